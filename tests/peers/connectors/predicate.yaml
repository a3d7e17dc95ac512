# The router has a predicate, and the password comes from the worker's environment.
apiVersion: kafka.strimzi.io/v1beta2
kind: KafkaConnector
metadata:
  name: predicate
spec:
  class: io.debezium.connector.postgresql.PostgresConnector
  tasksMax: 1
  config:
    plugin.name: pgoutput
    database.hostname: 127.0.0.1
    database.port: "@PORT@"
    database.user: postgres
    database.password: ${env:HOME}
    database.dbname: predicate
    topic.prefix: predicate
    slot.name: predicate
    table.include.list: public.outbox
    transforms: outbox
    transforms.outbox.type: io.debezium.transforms.outbox.EventRouter
    transforms.outbox.route.topic.replacement: predicate.${routedByValue}
    transforms.outbox.predicate: isOutbox
    predicates: isOutbox
    predicates.isOutbox.type: org.apache.kafka.connect.transforms.predicates.TopicNameMatches
    predicates.isOutbox.pattern: predicate\.public\.outbox
    topic.creation.default.partitions: 5
    topic.creation.default.replication.factor: 1
    publication.autocreate.mode: filtered
