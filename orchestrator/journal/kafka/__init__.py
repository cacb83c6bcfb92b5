"""The journal of cluster mode: a Kafka topic, which every node tails into a SQLite replica."""
