"""A diff and a profile as HTML with inline styles, which a saved cell shows with no script."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from ...client.diagnosis.results import FINDINGS_SHOWN, Diff, Profile, memory_of
from ...protocol.findings import Finding, Mesh
from ...protocol.ranks import format_ranks
from . import html

_MOST_DRAWN = 256  # ranks of a mesh
_ROW_OF_RANKS = 16  # where there is no mesh
_MOST_MESHES = 3
_AGREEING = "background:#7a8ca033"
_ODD = ("#e07b00", "#b05ad6", "#e5534b", "#2f9e8f")
_ACTIVITIES = {"computing": "#3b8eea", "waiting": "#b9c2cc", "loading": "#e07b00"}
_CELL = "padding:1px 8px;text-align:left;font-size:13px"


def of_diff(diff: Diff) -> str:
    ranks = tuple(sorted(diff.ranks))
    mesh = diff._mesh or Mesh((), (min(len(ranks), _ROW_OF_RANKS),), ranks)
    rows, drawn = list[str](), set[object]()
    for finding in diff.findings[:FINDINGS_SHOWN]:
        is_new = (finding.ranks, finding.groups) not in drawn and len(drawn) < _MOST_MESHES
        picture = _mesh(mesh, finding) if is_new and len(mesh.ranks) <= _MOST_DRAWN else ""
        drawn.add((finding.ranks, finding.groups))
        rows.append(html.pre(escape(finding.text) if rows else html.odd(finding.text)) + picture)
    return "".join(rows) + _lines([diff._verdict], diff.notes)


def _mesh(mesh: Mesh, finding: Finding) -> str:
    """Its last dimension runs across. Ranks that agree with each other have one colour."""
    groups, width = finding.groups[1:] or (finding.ranks,), mesh.shape[-1]
    colours = {rank: _ODD[at % len(_ODD)] for at, group in enumerate(groups) for rank in group}
    rows = []
    for start in range(0, len(mesh.ranks), width):
        cells = (
            (rank, f"background:{colours[rank]};color:#fff" if rank in colours else _AGREEING)
            for rank in mesh.ranks[start : start + width]
        )
        boxes = (
            f'<span style="display:inline-block;min-width:3ch;margin:1px;padding:1px 3px;'
            f'text-align:center;{style}">{f"<b>{rank}</b>" if rank in colours else rank}</span>'
            for rank, style in cells
        )
        rows.append(f"<div>{''.join(boxes)}</div>")
    *down, across = mesh.names or ("",)
    axes = ", ".join(
        filter(None, (across and f"{across} →", " and ".join(down) + " ↓" * bool(down)))
    )
    grid = f'<div style="font-size:12px;margin-right:1ch">{"".join(rows)}</div>'
    return (
        f'<div style="display:flex;margin:2px 0 6px 2ch">{grid}{html.pre(html.muted(axes))}</div>'
    )


def of_profile(profile: Profile) -> str:
    named = {rank for finding in profile.findings for rank in finding.ranks}
    keys = (f'<span style="color:{colour}">■</span> {name}' for name, colour in _ACTIVITIES.items())
    rows = [_row("th", ["rank", "", *keys, "memory", "busiest line"])]
    for ranks, each in profile._rows():
        shares = [getattr(each, name) for name in _ACTIVITIES]
        label = html.odd(format_ranks(ranks)) if ranks <= named else format_ranks(ranks)
        percents = (f"{share:.0%}" for share in shares)
        rows.append(
            _row("td", [label, _bar(shares), *percents, memory_of(each), escape(each.busiest)])
        )
    findings = "".join(html.pre(html.odd(finding.text)) for finding in profile.findings)
    table = f'<table style="margin:4px 0">{"".join(rows)}</table>' * bool(profile.ranks)
    return (
        findings
        + _lines([profile._verdict], [profile._heading])
        + table
        + _lines([profile._on_trace])
    )


def _bar(shares: Sequence[float]) -> str:
    parts = (
        f'<div style="width:{share:.1%};background:{colour}"></div>'
        for share, colour in zip(shares, _ACTIVITIES.values(), strict=True)
    )
    return f'<div style="display:flex;width:200px;height:12px">{"".join(parts)}</div>'


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{cell}</{tag}>' for cell in cells) + "</tr>"


def _lines(plain: Iterable[str], muted: Iterable[str] = ()) -> str:
    lines = (*map(escape, filter(None, plain)), *map(html.muted, filter(None, muted)))
    return "".join(map(html.pre, lines))
