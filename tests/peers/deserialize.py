"""Decodes keys and values with Confluent's deserializers, and prints each as a line of JSON.

Usage: deserialize.py REGISTRY FORMAT TOPIC PART HEX... For Protobuf, the variable MESSAGE is the
full name of a message, and the current directory has the .proto files.
"""

import glob
import importlib
import json
import os
import sys

import grpc_tools.protoc
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pool, json_format, message_factory


def protobuf_class(name: str) -> type:
    included = os.path.join(os.path.dirname(grpc_tools.__file__), "_proto")
    files = glob.glob("*.proto")
    assert grpc_tools.protoc.main(["protoc", "-I.", f"-I{included}", "--python_out=.", *files]) == 0
    sys.path.append(".")
    for file in files:
        importlib.import_module(file.replace(".proto", "_pb2"))
    return message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(name))


url, kind, topic, part, *records = sys.argv[1:]
client = SchemaRegistryClient({"url": url})
by_topic = {"subject.name.strategy.type": "TOPIC"}
if kind == "avro":
    deserialize = AvroDeserializer(client, conf=by_topic)
elif kind == "json-schema":
    deserialize = JSONDeserializer(None, schema_registry_client=client, conf=by_topic)
else:
    deserialize = ProtobufDeserializer(protobuf_class(os.environ["MESSAGE"]), by_topic)
for record in records:
    value = deserialize(bytes.fromhex(record), SerializationContext(topic, part))
    if kind == "protobuf":
        value = json_format.MessageToDict(value, preserving_proto_field_name=True)
    print(json.dumps(value, default=str))
