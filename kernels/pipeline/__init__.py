"""The one way that every call runs: arguments -> `Request` -> `LaunchPlan` -> `run`.

A request is a call without its addresses. A planner checks it and turns it into a plan, before
anything is allocated. Running a plan allocates, fills in the addresses and launches. Plans are
cached by request, so a repeated call differs from the first only in skipping the planner.
"""
