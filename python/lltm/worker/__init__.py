"""The Python side of lltm-bench's worker. It runs the user's code and reads clocks; lltm-bench does all the judging."""
