"""The namespace of our torch operators. A build for the Hugging Face Hub generates its own version of this file."""

import hashlib

# Two copies in one process must not share a name: the second would silently take over the first one's calls.
_NAMESPACE = "int8_attention_" + hashlib.sha256(__name__.encode(errors="replace")).hexdigest()[:10]


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{_NAMESPACE}::{op_name}"
