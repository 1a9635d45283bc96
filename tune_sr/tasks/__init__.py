"""What differs between super-resolution and classification: batches, losses, metrics and baselines."""

from tune_sr.problem import Problem
from tune_sr.tasks.base import Task
from tune_sr.tasks.classification import Classification
from tune_sr.tasks.super_resolution import SuperResolution


def task_of(problem: Problem) -> Task:
    return (Classification if problem.settings.task == "classification" else SuperResolution)(problem)
