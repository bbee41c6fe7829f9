"""The training example, run twice as a user would."""

import re
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_lora.py"


@pytest.fixture(scope="module")
def outputs():
    return [subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=1800) for _ in range(2)]


def figures(pattern, output):
    return [float(figure) for figure in re.findall(pattern, output)]


def test_the_reward_rises_in_training_and_on_other_questions(outputs):
    print(outputs[0])
    rewards = figures(r"step \d+: reward ([\d.]+)", outputs[0])
    before, after = figures(r"held out \w+: reward ([\d.]+)", outputs[0])
    assert mean(rewards[-2:]) > mean(rewards[:2]) + 0.3
    assert after > before + 0.3


def test_the_trainer_computes_the_logprobs_that_were_sampled_with(outputs):
    assert max(figures(r"logprob gap ([^,]+)", outputs[0])) < 1e-3


def test_a_second_run_has_the_same_rollouts(outputs):
    assert len(set(re.findall(r"rollouts (\w+)", outputs[0]))) == 6
    assert outputs[0] == outputs[1]
