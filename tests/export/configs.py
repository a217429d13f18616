"""Parses configurations with protobuf's own parser, against the fields that NVIDIA's schemas have."""

from itertools import count

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

Field = descriptor_pb2.FieldDescriptorProto
SCALARS = {int: Field.TYPE_INT64, float: Field.TYPE_FLOAT, str: Field.TYPE_STRING, bool: Field.TYPE_BOOL}
DATA_TYPES = tuple(f"TYPE_{name}" for name in ("BOOL", "UINT8", "INT64", "FP16", "FP32"))
TRITON = {
    "backend": str,
    "max_batch_size": int,
    "input": [{"name": str, "data_type": DATA_TYPES, "dims": [int], "allow_ragged_batch": bool}],
    "output": [{"name": str, "data_type": DATA_TYPES, "dims": [int]}],
    "instance_group": [{"count": int, "kind": ("KIND_AUTO", "KIND_GPU", "KIND_CPU"), "gpus": [int]}],
    "dynamic_batching": {"max_queue_delay_microseconds": int},
    "sequence_batching": {"max_sequence_idle_microseconds": int, "oldest": {"max_candidate_sequences": int}},
    "parameters": [{"key": str, "value": {"string_value": str}}],
}
NVINFERSERVER = {
    "infer_config": {
        "unique_id": int,
        "gpu_ids": [int],
        "max_batch_size": int,
        "backend": {
            "inputs": [{"name": str, "dims": [int]}],
            "triton": {"model_name": str, "version": int, "grpc": {"url": str}},
        },
        "preprocess": {
            "network_format": ("MEDIA_FORMAT_NONE", "IMAGE_FORMAT_RGB", "IMAGE_FORMAT_BGR", "IMAGE_FORMAT_GRAY"),
            "tensor_order": ("TENSOR_ORDER_NONE", "TENSOR_ORDER_LINEAR", "TENSOR_ORDER_NHWC"),
            "tensor_name": str,
            "maintain_aspect_ratio": int,
            "symmetric_padding": int,
            "frame_scaling_filter": int,
            "normalize": {"scale_factor": float, "channel_offsets": [float]},
        },
        "postprocess": {"labelfile_path": str, "classification": {"threshold": float}, "other": {"type_name": str}},
    },
    "input_control": {"process_mode": ("PROCESS_MODE_DEFAULT", "PROCESS_MODE_FULL_FRAME")},
    "output_control": {"output_tensor_meta": bool},
}


def parsed(path, schema):
    """In a schema, a list is a repeated field and a tuple an enum."""
    file, numbers = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto3"), count()

    def declare(fields):
        message = file.message_type.add(name=f"Message{next(numbers)}")
        for number, (name, kind) in enumerate(fields.items(), start=1):
            label, kind = (Field.LABEL_REPEATED, kind[0]) if isinstance(kind, list) else (Field.LABEL_OPTIONAL, kind)
            field = message.field.add(name=name, number=number, label=label)
            if isinstance(kind, dict):
                field.type, field.type_name = Field.TYPE_MESSAGE, declare(kind)
            elif isinstance(kind, tuple):
                values = [{"name": word, "number": place} for place, word in enumerate(kind)]
                field.type = Field.TYPE_ENUM
                field.type_name = message.enum_type.add(name=f"Enum{number}", value=values).name
            else:
                field.type = SCALARS[kind]
        return message.name

    root, pool = declare(schema), descriptor_pool.DescriptorPool()
    pool.Add(file)
    return text_format.Parse(path.read_text(), message_factory.GetMessageClass(pool.FindMessageTypeByName(root))())
