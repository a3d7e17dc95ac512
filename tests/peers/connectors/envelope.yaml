# The value is an object of the payload and three columns.
apiVersion: kafka.strimzi.io/v1beta2
kind: KafkaConnector
metadata:
  name: envelope
spec:
  class: io.debezium.connector.postgresql.PostgresConnector
  tasksMax: 1
  config:
    plugin.name: pgoutput
    database.hostname: 127.0.0.1
    database.port: "@PORT@"
    database.user: postgres
    database.password: hunter2
    database.dbname: envelope
    topic.prefix: envelope
    slot.name: envelope
    table.include.list: public.outbox
    transforms: outbox
    transforms.outbox.type: io.debezium.transforms.outbox.EventRouter
    transforms.outbox.table.expand.json.payload: true
    transforms.outbox.table.fields.additional.placement: type:envelope:eventType,version:envelope,id:envelope:eventId,type:header
    transforms.outbox.route.topic.replacement: envelope.${routedByValue}
    transforms.outbox.route.tombstone.on.empty.payload: true
    value.converter: org.apache.kafka.connect.json.JsonConverter
    value.converter.schemas.enable: false
