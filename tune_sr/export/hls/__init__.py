"""Export as an hls4ml project.

firmware    a quantised model -> chains of layers, with what comes before and after each
layers      a chain -> hls4ml's layers, each with its types
prepare     what comes before and after -> prepare.py
project     writes the folder, builds it, and compares it with the model
"""
