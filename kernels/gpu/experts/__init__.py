"""A mixture of experts: `dispatch` groups the rows by expert, `matmul` multiplies, and `combine` adds up."""
