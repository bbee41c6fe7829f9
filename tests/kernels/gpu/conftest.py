from importlib.util import find_spec

# They need a GPU or the interpreter, so they run only when named: by `make test-gpu` or `test-interpreter`.
collect_ignore = ["device"]
if not find_spec("triton"):  # it exists only for Linux
    collect_ignore += ["test_report.py", "test_start.py"]
