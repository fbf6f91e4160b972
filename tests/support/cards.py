"""A card of each architecture, as its driver describes it."""

from nbnorm.kernels.gpu.policy import DeviceProps

KIB, MIB = 2**10, 2**20
CARDS = {
    "T4": DeviceProps(75, 40, 1024, 16, 65536, 64 * KIB, 4 * MIB, True),
    "A100": DeviceProps(80, 108, 2048, 32, 65536, 163 * KIB, 40 * MIB, True),
    "RTX 3090": DeviceProps(86, 82, 1536, 16, 65536, 99 * KIB, 6 * MIB, True),
    "RTX 4090": DeviceProps(89, 128, 1536, 24, 65536, 99 * KIB, 72 * MIB, True),
    "H100": DeviceProps(90, 132, 2048, 32, 65536, 227 * KIB, 50 * MIB, True),
    "B200": DeviceProps(100, 148, 2048, 32, 65536, 227 * KIB, 126 * MIB, True),
    "RTX 5090": DeviceProps(120, 170, 1536, 24, 65536, 99 * KIB, 96 * MIB, True),
}
H100, T4, RTX_5090 = (CARDS[name] for name in ("H100", "T4", "RTX 5090"))


def blocks_that_fit(card, threads, registers, shared_bytes):
    """On the whole card at once, by the occupancy rules. It shares no code with the planner."""
    reserved = KIB if card.arch >= 80 else 0  # the driver's own, in each block
    warps, warp_registers = -(-threads // 32), -(-registers * 32 // 256) * 256
    return card.multiprocessors * min(
        card.blocks_per_sm,
        card.threads_per_sm // 32 // warps,
        card.registers_per_sm // 4 // warp_registers * 4 // warps,
        (card.shared_per_block + reserved) // max(shared_bytes + reserved, 1),
    )
