"""Show a run's progress: terminal lines, logs, dashboards, a plot, costs, profiles and warnings.

`Report` is what the loop calls. This folder may use the rest of `training` except the loop, and every folder below it.
"""
