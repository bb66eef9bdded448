"""What the stages share: the job's context, its search strategy, the store's keys, and the records between stages."""
