"""Works on a PVC from outside the cluster, through a pod that lives as long as one command."""
