"""Payloads to bytes and back, with validation."""

from unibus._codec.decoding import Decoder, decoder_for
from unibus._codec.encoding import CodecWriter, JsonWriter
from unibus._codec.explaining import explain
from unibus._codec.labels import BINARY, JSON, JsonBytes
from unibus._codec.model import validator_for
from unibus._codec.protocols import AnyCodec, Codec

__all__ = [
    "BINARY",
    "JSON",
    "AnyCodec",
    "Codec",
    "CodecWriter",
    "Decoder",
    "JsonBytes",
    "JsonWriter",
    "decoder_for",
    "explain",
    "validator_for",
]
