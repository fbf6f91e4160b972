"""The compute behind nbnorm. It imports nothing from nbnorm, so the folder also works alone."""
