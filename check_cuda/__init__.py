"""Compile train_gpt.py's GPU graphs for an H100, on a machine that has none. See docs/check-cuda.md.

h100.py      what torch and Triton are told about the card
meta.py      the script's runtime on meta tensors, which have shapes and no values
drive.py     the real trainer and evaluator, run on those
compiler.py  what stands in for torch.compile: it names the graphs and notes their faults
codegen.py   one graph through Inductor's CUDA code generation
kernels.py   Triton source to sm_90 machine code
report.py    the table and the JSON
"""
