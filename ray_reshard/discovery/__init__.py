"""What a folder holds: the steps of a run, the files of a model, and everything else."""
