"""Parquet files that pyarrow cannot write, encoded directly in Thrift's compact protocol."""

import struct

# Thrift's field types
INT32 = 5
INT64 = 6
BINARY = 8
LIST = 9
STRUCT = 12
# Parquet's repetition types
REQUIRED = 0
VECTOR = 3


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_value(thrift_type, value):
    """A struct is {field id: (type, value)}, and a list is (element type, values)."""
    if thrift_type == BINARY:
        return encode_varint(len(value)) + value.encode()
    if thrift_type == LIST:
        return bytes([len(value[1]) << 4 | value[0]]) + b"".join(encode_value(value[0], item) for item in value[1])
    if thrift_type == STRUCT:
        fields = (bytes([item[0]]) + encode_varint(2 * key) + encode_value(*item) for key, item in value.items())
        return b"".join(fields) + b"\0"
    return encode_varint(2 * value)


def encode_page(values, version):
    data, count = struct.pack(f"<{len(values)}q", *values), len(values)
    if version == 1:
        header = {1: (INT32, 0), 5: (STRUCT, {key: (INT32, n) for key, n in enumerate([count, 0, 3, 3], 1)})}
    else:
        header = {1: (INT32, 3), 8: (STRUCT, {key: (INT32, n) for key, n in enumerate([count, 0, count, 0, 0, 0], 1)})}
    return encode_value(STRUCT, header | {2: (INT32, len(data)), 3: (INT32, len(data))}) + data


def encode_schema(names, vector_length):
    schema = [{4: (BINARY, "schema"), 5: (INT32, len(names))}]
    for name in names:
        if vector_length:
            schema.append({3: (INT32, REQUIRED), 4: (BINARY, name), 5: (INT32, 1), 10: (STRUCT, {19: (STRUCT, {})})})
            schema.append({3: (INT32, VECTOR), 4: (BINARY, "list"), 5: (INT32, 1), 11: (INT32, vector_length)})
        schema.append({1: (INT32, 2), 3: (INT32, REQUIRED), 4: (BINARY, "element" if vector_length else name)})
    return schema


def encode_file(*row_groups, page_version=1, vector_length=None):
    """Each row group maps column names to pages of int64 values. With `vector_length`, they have the VECTOR type."""
    body = b"PAR1"
    groups = []
    for columns in row_groups:
        chunks = []
        for name, pages in columns.items():
            data = b"".join(encode_page(page, page_version) for page in pages)
            value_count = sum(map(len, pages))
            path = [name, "list", "element"] if vector_length else [name]
            metadata = {1: (INT32, 2), 2: (LIST, (INT32, [0])), 3: (LIST, (BINARY, path)), 4: (INT32, 0)}
            metadata |= {5: (INT64, value_count), 6: (INT64, len(data)), 7: (INT64, len(data)), 9: (INT64, len(body))}
            chunks.append({2: (INT64, 0), 3: (STRUCT, metadata)})
            body += data
        row_count = value_count // (vector_length or 1)
        groups.append({1: (LIST, (STRUCT, chunks)), 2: (INT64, len(body)), 3: (INT64, row_count)})
    schema = encode_schema(row_groups[0], vector_length)
    total_row_count = sum(group[3][1] for group in groups)
    fields = {1: (INT32, 2), 2: (LIST, (STRUCT, schema)), 3: (INT64, total_row_count), 4: (LIST, (STRUCT, groups))}
    footer = encode_value(STRUCT, fields)
    return body + footer + struct.pack("<I", len(footer)) + b"PAR1"
