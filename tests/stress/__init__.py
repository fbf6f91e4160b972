"""Programs that stress nbnorm, each in a process of its own. Tests run all but `sanitize`."""
