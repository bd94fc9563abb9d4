"""Jobs on Slurm.

A queue can take days and a terminal does not last that long, so the job looks after itself. Its batch script
starts the keeper (`__main__`), which follows and restarts the nodes inside the allocation just as a step does on
a laptop, and requeues the job before the time limit. The login node only submits, watches and collects.
"""
