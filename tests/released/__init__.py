"""What the release (commit 57688aa) answered, wrote and named. An upgrade must keep all of it.

These tests use only what a user can. When one fails, fix the product: `replies.jsonl` and `files/` are
never edited. To record new cases, add them and run `RECORD_NEW_CASES=1 pytest tests/released/test_llm.py`.
"""
