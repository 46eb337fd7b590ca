"""Installs conda-forge's packages into a folder, with no conda and no root."""

import asyncio
from pathlib import Path

import rattler

HERE = str(rattler.Subdir.current())


def install(folder: Path, *packages: str, subdir: str = HERE) -> Path:
    """`subdir` is conda's name for the platform, such as "win-64". A folder that has the packages is left alone."""
    receipt, wanted = folder / "packages.txt", "\n".join(packages)
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"Installing {', '.join(packages)} from conda-forge into {folder}", flush=True)
        asyncio.run(_install(folder, packages, rattler.Subdir(subdir)))
        receipt.write_text(wanted)
    return folder


async def _install(folder: Path, packages: tuple[str, ...], subdir: rattler.Subdir) -> None:
    records = await rattler.solve(
        ["conda-forge"], packages, platforms=[subdir, "noarch"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, folder, platform=subdir, show_progress=False)
