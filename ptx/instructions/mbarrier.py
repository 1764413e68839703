"""Barriers in shared memory that count arrivals and bytes."""

from ptx.language import b32, instruction, pred

initialize = instruction("mbarrier.init.shared::cta.b64 [$0], $1;", None, b32, b32)
arrive = instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", None, b32)
arrive_expecting_bytes = instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", None, b32, b32)
arrive_after_copies = instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", None, b32)
_UNTIL_PASSED = (
    "{{\n.reg .pred done;\nagain:\nmbarrier.{}.parity.shared::cta.b64 done, [$0], $1;\n@!done bra again;\n}}"
)
wait = instruction(_UNTIL_PASSED.format("try_wait"), None, b32, b32)
poll = instruction(_UNTIL_PASSED.format("test_wait"), None, b32, b32)  # Before Hopper, a waiting thread cannot sleep.
has_passed = instruction("mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;", pred, b32, b32)
