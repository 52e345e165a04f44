"""Lets Highway load on a system older than GCC 12:  backport_highway.py libhwy.so

conda-forge has it only as a shared library, which takes one function from GCC 12's libgcc_s. Only its debugging aid
for printing a float16 calls that, so the reference can be made optional.
"""

import sys
from pathlib import Path

import lief


def main(file: Path) -> None:
    library = lief.ELF.parse(file)
    assert library is not None
    symbol = library.get_dynamic_symbol("__extendhfdf2")
    if symbol.binding == lief.ELF.Symbol.BINDING.WEAK:
        return
    symbol.binding = lief.ELF.Symbol.BINDING.WEAK
    symbol.symbol_version.as_global()
    library.remove_version_requirement("libgcc_s.so.1")
    draft = file.with_suffix(".part")  # The file itself is a hard link into conda's cache.
    library.write(draft)
    draft.replace(file)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
