"""The launcher: reading and checking options, the training loop, resuming, and the test table. Needs BasicSR."""

from ..registration import require_basicsr

require_basicsr()
