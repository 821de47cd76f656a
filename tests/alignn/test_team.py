"""Ranks that sum a tensor as their last act, as all but the first do in a training."""

import subprocess
import sys

import pytest

from tests.native import ROOT

# On torch 2.2, a group that ends while gloo still holds the tensor can hang, so this ends many.
RANK = """
import faulthandler, sys, torch
from lazygraph.alignn.runs.team import Member

faulthandler.dump_traceback_later(120, exit=True)
rank, sums = int(sys.argv[1]), []
member = Member(rank, 2, torch.device("cpu"))
for turn in range(100):
    member._join(lambda it: sums.append(int(it.total(torch.tensor(rank + turn)))), f"{sys.argv[2]}/{turn}")
print(sums)
"""


@pytest.mark.slow
def test_ranks_end_right_after_a_sum(tmp_path):
    commands = [[sys.executable, "-c", RANK, rank, tmp_path.as_uri()] for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for command in commands]
    assert [rank.communicate()[0] for rank in ranks] == [f"{list(range(1, 200, 2))}\n"] * 2
