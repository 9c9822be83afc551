from benchmarks.hlo import Kernel, kernels_of_a_step

PROGRAM = """
%fused (a: f32[8]) -> f32[8] {
  ROOT %inner = f32[8]{0} negate(%a)
}

%turn (state: (f32[8], bf16[2,4])) -> (f32[8], bf16[2,4]) {
  %state = (f32[8]{0}, /*index=1*/bf16[2,4]{1,0}) parameter(0)
  %x = f32[8]{0} get-tuple-element(%state), index=0
  %y = bf16[2,4]{1,0} get-tuple-element(%state), index=1
  %z = pred[8]{0} fusion(%x, /*index=1*/%y), kind=kLoop, calls=%fused
  ROOT %c.1 = (bf16[2,4]{1,0}, u8[0]{0}) custom-call(%y, %z), custom_call_target="__cudnn$conv"
}

ENTRY %main (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %loop = f32[8]{0} while(%p), condition=%goes_on, body=%turn
}
"""


def test_a_step_is_the_loops_body_and_moves_its_kernels_inputs_and_outputs():
    expected = [Kernel("fusion", 32 + 16 + 8), Kernel("__cudnn$conv", 16 + 8 + 16, 2 * 8 * 2)]
    assert kernels_of_a_step(PROGRAM) == expected
