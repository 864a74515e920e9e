# /// script
# # The oldest generator that we support: its output refuses to load on any older protobuf.
# dependencies = ["grpcio-tools==1.76.0"]
# ///
"""Write the Python messages and the runner's types from runner.proto. With --check, fail if they differ."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

ROOT = Path(__file__).resolve().parents[1]
PYTHON_DIR = Path("flowcage/wire/generated")
SCALARS = {Field.TYPE_STRING: "string", Field.TYPE_BOOL: "boolean", Field.TYPE_UINT32: "number"}
# The runner only sends these, and a parser takes a uint64 as a number too.
SCALARS |= {Field.TYPE_DOUBLE: "number", Field.TYPE_UINT64: "number"}


def typescript(proto: FileDescriptorProto) -> Iterator[str]:
    yield "// Generated from protos/runner.proto by protos/generate.py. Do not edit."
    service = proto.service[0]
    yield f'\nexport const METHOD = "/{proto.package}.{service.name}/{service.method[0].name}";'
    for value in proto.enum_type[0].value[1:]:
        yield f"export const {value.name} = {value.number};"
    for message in proto.message_type:
        if not message.field:
            yield f"\nexport type {message.name} = Record<string, never>;"
            continue
        yield f"\nexport interface {message.name} {{"
        for field in message.field:
            kind = field.type_name.rpartition(".")[2] or SCALARS[field.type]
            yield f"  {field.json_name}?: {kind}{'[]' if field.label == Field.LABEL_REPEATED else ''};"
        yield "}"


def generate() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        flags = [f"--python_out={out}", f"--pyi_out={out}", f"--descriptor_set_out={out / 'set'}"]
        source = [f"-I{PYTHON_DIR}={ROOT / 'protos'}", str(ROOT / "protos/runner.proto")]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, *source], check=True)
        files = {ROOT / "client" / PYTHON_DIR / path.name: path.read_text() for path in (out / PYTHON_DIR).iterdir()}
        proto = FileDescriptorSet.FromString((out / "set").read_bytes()).file[0]
    return files | {ROOT / "runner_image/protocol.ts": "\n".join(typescript(proto)) + "\n"}


def main() -> None:
    for path, text in generate().items():
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} does not match runner.proto; run: uv run protos/generate.py")


if __name__ == "__main__":
    main()
