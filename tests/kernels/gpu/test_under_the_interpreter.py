def test_the_device_tests_pass(interpreter_run):
    process, output = interpreter_run
    assert process.wait(timeout=1200) == 0, output.read_text()
    assert "skipped" not in output.read_text()
