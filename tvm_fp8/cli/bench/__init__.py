"""`tvm-fp8 bench`: the command, its shapes and tables, and a file for each benchmark."""
