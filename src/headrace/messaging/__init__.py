"""Message queues and their batch consumers."""
