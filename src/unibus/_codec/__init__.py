"""Payloads to bytes and back, with validation."""

from unibus._codec.decoding import Decoder, decoder_for
from unibus._codec.explaining import explain
from unibus._codec.labels import BINARY, JSON, JsonBytes
from unibus._codec.model import Codec

__all__ = ["BINARY", "JSON", "Codec", "Decoder", "JsonBytes", "decoder_for", "explain"]
