"""Pure decisions on batching, delivery, retention and consumer concurrency."""
