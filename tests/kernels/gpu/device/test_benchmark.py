import torch

from benchmarks.gpu.__main__ import report
from benchmarks.gpu.workload import Scale
from tests.kernels.gpu.support import TOY


def test_the_benchmark_runs_at_a_toy_scale(kernels, capsys):
    sizes = {"sequences": 2, "context": 8, "prompt": 5, "matmul_rows": (3,), "copy_bytes": 1000, "repeats": 1}
    report(kernels, Scale(spec=TOY, dtype=torch.bfloat16, vocabulary=127, **sizes))
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert [row[2] for row in rows if row[3] == "Ratio"] == [
        f"{peer}, us" for peer in ("cuBLAS", "SDPA", "transformers", "bandwidth floor")
    ]
    assert sum(float(row[3]) > 0 for row in rows if row[3] != "Ratio") == 5 + 3 + 3 + 3
