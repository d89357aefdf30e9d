"""What the processes of a job need in order to run together."""
