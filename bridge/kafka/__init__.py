"""What nodes and workers both need of Kafka. Only `config` may be imported without loading aiokafka."""
