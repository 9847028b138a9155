"""How a rewritten kernel tells the host that it ran, or that it was refused: it prints one line.

That works however the kernel was built, cached or launched, and leaves the CUDA context whole, which a trap would not.
"""

import re
from dataclasses import dataclass

DECLARATION = ".extern .func (.param .b32 status) vprintf (.param .b64 format, .param .b64 values);"

_LINE = re.compile(r"samebits-emulation\t(.*)\t(.*)\t(.*)\n")

_UNLESS_FIRST_THREAD = """
    .reg .b32 %emu_place<6>;
    .reg .pred %emu_other;
    mov.u32 %emu_place0, %tid.x;
    mov.u32 %emu_place1, %tid.y;
    mov.u32 %emu_place2, %tid.z;
    mov.u32 %emu_place3, %ctaid.x;
    mov.u32 %emu_place4, %ctaid.y;
    mov.u32 %emu_place5, %ctaid.z;
    lop3.b32 %emu_place0, %emu_place0, %emu_place1, %emu_place2, 0xFE;
    lop3.b32 %emu_place3, %emu_place3, %emu_place4, %emu_place5, 0xFE;
    or.b32 %emu_place0, %emu_place0, %emu_place3;
    setp.ne.u32 %emu_other, %emu_place0, 0;
    @%emu_other bra $emu_announced;
"""


@dataclass(frozen=True)
class Announcement:
    function: str
    approximate: tuple[str, ...] = ()
    """The approximate instructions in it."""
    refusal: str = ""
    """Why it did nothing."""

    @property
    def line(self) -> str:
        return f"samebits-emulation\t{self.function}\t{' '.join(self.approximate)}\t{self.refusal}\n"

    def ptx(self, first_thread_only: bool) -> str:
        text = self.line.replace("%", "%%").encode() + b"\0"
        code = f"""{{
            {_UNLESS_FIRST_THREAD if first_thread_only else ""}
            .global .align 1 .b8 $emu_line[{len(text)}] = {{{", ".join(map(str, text))}}};
            .reg .b64 %emu_format;
            .param .b64 $emu_format;
            .param .b64 $emu_values;
            .param .b32 $emu_status;
            cvta.global.u64 %emu_format, $emu_line;
            st.param.b64 [$emu_format], %emu_format;
            st.param.b64 [$emu_values], 0;
            call ($emu_status), vprintf, ($emu_format, $emu_values);
            $emu_announced:
        }}"""
        # Kernels may count on their first warp being converged when they start.
        converge = "bar.warp.sync 0xFFFFFFFF;" if first_thread_only and not self.refusal else ""
        return f"\n{' '.join(code.split())} {converge}\n"


def separate(output: str) -> tuple[list[Announcement], str]:
    """The announcements in what a process printed, and the rest of it."""
    found = (
        Announcement(function, tuple(approximate.split()), refusal)
        for function, approximate, refusal in _LINE.findall(output)
    )
    return list(dict.fromkeys(found)), _LINE.sub("", output)
