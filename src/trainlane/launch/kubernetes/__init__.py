"""Jobs on Kubernetes. Each kind of job shares the pod template, and the reading of its pods."""
