"""Figures, the HTML report and TensorBoard. None of them needs torch."""
