"""Background duties, one to a module. Each does a bounded batch inside an admission cycle."""
