"""Tables, nested labels and text in JSON. Each layout is read both whole and in pieces."""

import gzip
import io
import json
import time
import tracemalloc
from collections import deque

import ase.db
import ase.io
import numpy as np
import pytest
from ase.build import bulk
from hypothesis import given, settings
from hypothesis import strategies as st
from pymatgen.entries.computed_entries import ComputedStructureEntry

from lazygraph import StructureError, load
from lazygraph.io.formats import json_stream, parsing, split_file
from tests.io.formats.public_sets import FORCES, assert_labels, crystal, mptrj_record, save
from tests.io.inputs import cif, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CSCL, CSBR = crystal().as_dict(), crystal(4.3, "Br").as_dict()


@pytest.fixture(params=[2**18, 1500, 400], ids=["whole", "by structure", "in small pieces"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "_WINDOW", request.param)
    return tmp_path / "a.json"


def table(count=12, **more):
    pandas = pytest.importorskip("pandas")
    columns = {"structure": [CSCL, CSBR] * (count // 2), "gap": np.arange(count) / 2, **more}
    return pandas.DataFrame(columns, [f"mb-{index}" for index in range(count)])


@pytest.mark.parametrize("orient", ["split", "columns", "index", "table", "records"])
@pytest.mark.parametrize("order", [1, -1])
def test_pandas(orient, order, path):
    data = table(formula=["CsCl", "CsBr"] * 6, forces=[FORCES] * 12).iloc[:, ::order]
    data.to_json(path, orient=orient)
    structures = load(path)
    ids = [f"a.json@{index}" for index in range(12)] if orient == "records" else list(data.index)
    assert structures.ids == ids
    assert {name: values.tolist() for name, values in structures.properties.items()} == {
        "gap": list(data.gap)
    }
    assert structures.numbers.tolist() == [55, 17, 55, 35] * 6
    assert structures.atom_properties["forces"].tolist() == FORCES * 12
    assert structures.tags == {"formula": list(data.formula)}


@pytest.mark.parametrize("orient", ["split", "columns", "table"])
def test_a_column_of_ids_comes_before_row_numbers(orient, path):
    table().reset_index(names="mbid").to_json(path, orient=orient)
    structures = load(path)
    assert (structures.ids, list(structures.properties)) == (list(table().index), ["gap"])


@pytest.mark.parametrize("orient", ["split", "columns", "index", "table"])
def test_a_table_of_one_row(orient, path):
    table()[:1].to_json(path, orient=orient)
    structures = load(path)
    assert (structures.ids, structures.properties["gap"].tolist()) == (["mb-0"], [0])


def test_rows_without_names(path):
    table().to_json(path, orient="values")
    assert load(path).properties["target"].tolist() == list(table().gap)


@pytest.mark.parametrize("keys", ["index columns data", "columns data index", "data index columns"])
def test_matbench(keys, path):
    split = table().to_dict("split")
    text = json.dumps({key: split[key] for key in keys.split()})
    structures = load(write(path.parent, {"gap.json.gz": gzip.compress(text.encode())}))
    assert (structures.ids, structures.properties["gap"].tolist()) == (split["index"], list(table().gap))


def test_a_split_table_that_does_not_add_up_is_refused(path):
    split = table().to_dict("split")
    with pytest.raises(StructureError, match="11 entries for 12 rows"):
        load(save(path, split | {"index": split["index"][1:]}))
    with pytest.raises(StructureError, match="row 0 lacks a cell"):
        load(save(path, split | {"columns": ["structure"]}))


def test_columns_are_matched_by_key(path):
    structures = load(save(path, {"structure": {"a": CSCL, "b": CSBR, "c": CSCL}, "gap": {"c": 3, "a": 1}}))
    assert structures.ids == ["a", "b", "c"]
    np.testing.assert_array_equal(structures.properties["gap"], [1, np.nan, 3])


def test_a_label_without_its_structure_is_a_broken_record(path):
    with pytest.raises(StructureError, match=r"lost \(.*holds no structure"):
        load(save(path, {"structure": {"a": CSCL, "b": CSBR}, "gap": {"a": 1, "lost": 2, "b": 3}}))


def test_a_failed_relaxation_among_lists_is_a_broken_record(path):
    with pytest.raises(StructureError, match=r"KCl \(.*holds no structure"):
        load(save(path, {"CsCl": [{"structure": CSCL}] * 2, "KCl": "failed"}))


def test_lists_of_structures_without_labels_are_all_read(path):
    assert len(load(save(path, {"structures": [CSCL] * 3, "others": [CSBR] * 2}))) == 5


def test_several_columns_of_structures(path):
    data = table(initial=[CSBR] * 12)
    data[["initial", "structure", "gap"]].to_json(path)
    assert load(path).numbers.tolist() == [55, 17, 55, 35] * 6
    data.rename(columns={"structure": "final"}).to_json(path)
    with pytest.raises(StructureError, match=r"several columns of structures, \['final', 'initial'\]"):
        load(path)


@pytest.mark.parametrize("sort_keys", [False, True])
def test_lists_beside_the_structures(sort_keys, path):
    outputs = {"energy": [-1, -2, -3, -4], "forces": [FORCES] * 4}
    value = {"structures": [CSCL] * 4, "outputs": outputs, "ids": list("abcd"), "cutoff": 5}
    structures = load(save(path, value, sort_keys=sort_keys))
    assert structures.ids == list("abcd")
    assert_labels(structures, [-1, -2, -3, -4], stress=None)


@pytest.mark.parametrize(
    "value",
    [
        {"structures": [CSCL] * 4, "gaps": [1, 2]},
        {name: {"gaps": 1, "0": {"atoms": CSCL}, "1": {"atoms": CSCL}} for name in "ab"},
        {"train": [CSCL] * 2, "test": [CSCL] * 2, "gaps": [1, 2, 3, 4]},
    ],
)
def test_a_list_that_cannot_be_matched_is_named(value, path):
    with pytest.warns(UserWarning, match="'gaps' stands beside the structures"):
        structures = load(save(path, value))
    assert (len(structures), structures.properties) == (4, {})


def test_the_key_of_a_list_becomes_a_tag(path):
    records = [{"structure": CSCL, "gap": 1}] * 3
    assert load(save(path, {"train": records, "test": records})).tags == {
        "group": ["train"] * 3 + ["test"] * 3
    }


@pytest.mark.parametrize("count", [2, 12])
def test_a_dict_of_bare_structures(count, path):
    ids = [f"s{index}" for index in range(count)]
    assert load(save(path, dict.fromkeys(ids, CSCL))).ids == ids
    assert load(save(path, {name: {"final": CSCL} for name in ids})).ids == ids
    frames = load(save(path, {name: {"0": CSCL, "1": CSCL, "2": CSCL} for name in ids}))
    assert frames.ids == [f"{name}/{step}" for name in ids for step in range(3)]


def test_one_structure_and_one_record(path):
    assert load(save(path, CSCL)).numbers.tolist() == [55, 17]
    record = {"trajectory": [CSBR] * 4, "gap": 2, "structure": CSCL}
    structures = load(save(path, {"structure": CSCL, "initial_structure": CSBR, "gap": 2}))
    assert (structures.numbers.tolist(), structures.properties["gap"].tolist()) == ([55, 17], [2])
    with pytest.warns(UserWarning, match="'trajectory' is no array"):
        assert load(save(path, record)).numbers.tolist() == [55, 17]


def test_ase_s_database(path):
    ase.io.write(path, [bulk("Cu")] * 6)
    assert load(path).numbers.tolist() == [29] * 6


def test_nested_labels_in_ase_s_database(path):
    ase.db.connect(path).write(bulk("Cu"), data={"outputs": {"gap": 2.0, "forces": FORCES[:1], "by": "PBE"}})
    structures = load(path)
    assert (structures.properties["gap"].tolist(), structures.tags["by"]) == ([2], ["PBE"])
    assert structures.atom_properties["forces"].tolist() == FORCES[:1]


def test_nested_labels(path):
    records = [
        {"structure": CSCL, "group": "md", "outputs": {"energy": energy, "forces": FORCES}}
        for energy in (-6.5, -6.6)
    ]
    structures = load(save(path, records))
    assert_labels(structures, [-6.5, -6.6], stress=None)
    assert structures.tags == {"group": ["md"] * 2}


def test_nested_labels_of_one_name_keep_their_paths(path):
    record = {"structure": CSCL, "energy": 1, "pbe": {"energy": 2, "gap": 3, "id": 7}, "hse": {"gap": 4}}
    structures = load(save(path, [record]))
    labels = {name: values.item() for name, values in structures.properties.items()}
    assert labels == {"energy": 1, "pbe_energy": 2, "pbe_gap": 3, "pbe_id": 7, "hse_gap": 4}


def test_lines_with_an_entry_in_each(path):
    entry = ComputedStructureEntry(crystal(), -6.5, data={"e_form": -2.0}).as_dict()
    path.write_text("\n".join(json.dumps({"material_id": name, "entry": entry}) for name in "ab"))
    structures = load(path)
    assert structures.ids == ["a", "b"]
    assert [structures.properties[name].tolist() for name in ("energy", "e_form")] == [[-6.5] * 2, [-2] * 2]


def test_what_is_left_out_is_named_once(path):
    with pytest.warns(UserWarning, match="'bands' is no array of numbers"):
        structures = load(save(path, [{"structure": CSCL, "bands": [[1], [2, 3]]}] * 3))
    assert len(structures.report.warnings) == 1
    records = [{"structure": CSCL, "heat": {f"{row}{key}K": 1 for key in range(40)}} for row in "abc"]
    with pytest.warns(UserWarning, match="some under 'heat' are left out"):
        assert len(load(save(path, records)).properties) == 64


def test_a_label_that_is_not_chosen_is_not_checked(path):
    save(path, [{"structure": CSCL, "gap": 1, "forces": FORCES[:1], "bands": [[1], [2, 3]]}])
    assert load(path, labels=["gap"]).properties["gap"].tolist() == [1]


def test_text_and_numerals(path):
    rows = [
        ("NaN", "m-3m", "1.5", [1, None]),
        ("CsCl", "1", "failed", [2, 3]),
        ("NA", "mm2", "2", ["4", "5"]),
    ]
    records = [
        dict(zip(("formula", "class", "gap", "pair"), row, strict=True), structure=CSCL) for row in rows
    ]
    with pytest.warns(UserWarning, match="'gap' holds a word"):
        structures = load(save(path, records))
    assert structures.tags == {
        "formula": ["NaN", "CsCl", "NA"],
        "class": ["m-3m", "1", "mm2"],
        "gap": ["", "failed", ""],
    }
    np.testing.assert_array_equal(structures.properties["gap"], [1.5, np.nan, 2])
    np.testing.assert_array_equal(structures.properties["pair"], [[1, np.nan], [2, 3], [4, 5]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "windows-1252"])
def test_encodings(encoding, path):
    path.write_text(json.dumps({"Å-1": {"structure": CSCL, "by": "Müller"}}, ensure_ascii=False), encoding)
    structures = load(path)
    assert (structures.ids, structures.tags["by"]) == (["Å-1"], ["Müller"])


@pytest.mark.parametrize("orient", ["split", "columns", "index", "table", "records"])
def test_a_cut_anywhere_is_refused(orient, path):
    text = table(4).to_json(orient=orient)
    for end in [*range(1, len(text), 211), len(text) - 1]:
        path.write_text(text[:end])
        with pytest.raises(StructureError, match="cut short"):
            load(path)


@pytest.mark.parametrize(
    "broken", [{"error": "timeout"}, {"error": "oom", "code": 9}, {}, "failed", None, []]
)
@pytest.mark.parametrize(("count", "layout"), [(1, "structures"), (2, "grouped"), (12, "records")])
def test_no_member_of_a_dict_of_ids_vanishes(broken, count, layout, path):
    good = {f"mp-{index}": CSCL if layout == "structures" else {"atoms": CSCL} for index in range(count)}
    for value in ({"lost": broken} | good, good | {"lost": broken, "metadata": {"by": "me"}}):
        save(path, {"train": value} if layout == "grouped" else value)
        with pytest.raises(StructureError, match=r"lost \(.*holds no structure"):
            load(path)
        with pytest.warns(UserWarning, match="Skipped lost"):
            assert load(path, errors="skip").ids == list(good)


@pytest.mark.parametrize("repeated", ["a", "gap"])
def test_a_repeated_key_is_refused(repeated, path):
    text = json.dumps({name: {"atoms": CSCL, "gap": 1, "x": 2} for name in "abc"})
    path.write_text(text.replace('"c":' if repeated == "a" else '"x":', f'"{repeated}":'))
    with pytest.raises(StructureError, match=f"the key '{repeated}' twice"):
        load(path, errors="skip")


@pytest.mark.parametrize("orient", ["split", "columns", "index", "table", "records", "values"])
@pytest.mark.parametrize("row", [0, 2])
def test_a_word_among_the_structures_costs_only_its_row(orient, row, path):
    data = table(4)
    data.iloc[row, 0] = "failed"
    data.to_json(path, orient=orient)
    with pytest.warns(UserWarning, match=rf"Skipped (mb-|a\.json@){row} "):
        [labels] = load(path, errors="skip").properties.values()
    assert labels.tolist() == [gap for gap in data.gap if gap != row / 2]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("broken", ['{"atoms": {"sites": [', '{"atoms":', "failed", '{"a": 1, "a": 2}'])
@pytest.mark.parametrize("line", [1, 3, 4])
def test_a_broken_line_costs_only_itself(name, broken, line, tmp_path):
    lines = [json.dumps({"id": name, "atoms": CSCL}) for name in "abc"]
    lines.insert(line - 1, broken)
    path = write(tmp_path, {name: "\n".join(lines) + "\n"}) / name
    with pytest.raises(StructureError, match=f"@{line - 1} .*line {line}"):
        load(path)
    with pytest.warns(UserWarning, match=f"Skipped .*line {line}"):
        assert load(path, errors="skip").ids == list("abc")


def test_a_syntax_error_names_its_line_and_column(path):
    text = json.dumps([{"atoms": CSCL, "gap": gap} for gap in range(5)], indent=1).replace(
        '"gap": 3', '"gap": x'
    )
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text)
    with pytest.raises(StructureError, match=f"line {expected.value.lineno}, column {expected.value.colno} "):
        load(write(path.parent, {path.name: text}) / path.name)


def test_nesting_is_limited(path):
    def nested(depth):
        path.write_text('{"a":' * depth + json.dumps([{"atoms": CSCL}] * 3) + "}" * depth)
        return path

    assert len(load(nested(20))) == 3
    for depth in (70, 100_000):
        with pytest.raises(StructureError, match="nested too deeply"):
            load(nested(depth))


@pytest.mark.parametrize("orient", ["split", "columns", "index", "records"])
def test_records_with_the_text_of_a_cif(orient, path):
    data = table(2, material_id=["x", "y"]).drop(columns="structure").reset_index(drop=True)
    data.assign(cif=[cif(["Cu1 Cu 0 0 0 1"]), cif(["Au1 Au 0 0 0 1"])]).to_json(path, orient=orient)
    structures = load(path)
    assert (structures.numbers.tolist(), structures.properties["gap"].tolist()) == ([29, 79], [0, 0.5])
    assert structures.ids == (["0", "1"] if orient == "index" else ["x", "y"])


@pytest.mark.parametrize(("word", "number"), [("failed", 2), ("failed", "2"), ("metal", 2), ("metal", "2.0")])
@pytest.mark.parametrize("order", [1, -1])
def test_words_among_numbers_mean_the_same_in_any_order(word, number, order):
    records = [{"structure": CSCL, "gap": gap} for gap in [word] * 64 + [number]]
    with pytest.warns(UserWarning, match="'gap' holds a word"):
        structures = load(records[::order], primitive=False)
    np.testing.assert_array_equal(structures.properties["gap"], ([np.nan] * 64 + [2])[::order])


JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('[]{}"\\é, a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[}"\\a'), inner),
)


@settings(max_examples=40, deadline=None)
@given(st.lists(JSON), st.integers(64, 100))
def test_values_do_not_depend_on_where_a_read_ends(values, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_WINDOW", window)
        reader = json_stream.JsonStream(io.StringIO(json.dumps(values, ensure_ascii=False)))
        assert [json_stream.read_whole(item) for _, item in json_stream.members(reader.value())] == values
        assert not reader.peek()


@pytest.mark.parametrize("layout", ["mptrj", "entries", "split", "columns"])
@pytest.mark.slow
def test_a_large_file_is_never_held_whole(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "_WINDOW", 2**14)
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", 2**19)
    record, keys = mptrj_record(-1), [f"mp-{index}" for index in range(5000)]
    value = {
        "mptrj": {"mp-0": dict.fromkeys(keys[:2500], record)} | {key: {"a": record} for key in keys[2500:]},
        "entries": {"entries": [record] * 5000},
        "split": {"index": keys, "columns": ["structure"], "data": [[CSCL]] * 5000},
        "columns": {"structure": dict.fromkeys(keys, CSCL), "gap": dict.fromkeys(keys, 1)},
    }[layout]
    file = parsing.File.on_disk("a.json", "a.json", str(save(tmp_path / "a.json", value)))
    parses = split_file(file, None)
    next(parses)
    tracemalloc.start()
    [(count, _)] = deque(enumerate(parses, 2), maxlen=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < 3e6  # Decoded at once, each takes over 20 MB.


@pytest.mark.parametrize(
    ("start", "filling"),
    [
        ("[[", "0,"),
        ('{"a":[', "[0,0,0],"),
        ('{"lattice":{},"sites":[', '{"abc":[0,0,0]},'),
        ('{"a":"', "x"),
    ],
)
def test_one_huge_value_is_refused_without_being_decoded(start, filling, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", 2**25)
    monkeypatch.setattr(json_stream, "_WINDOW", 2**16)
    write(tmp_path, {"a.json": start + filling * (2**25 // len(filling) + 1)})
    began = time.process_time()
    with pytest.raises(StructureError, match="more than 32 MiB"):
        load(tmp_path / "a.json")
    assert time.process_time() - began < 1.5  # Decoding it takes several times as long.


def test_a_word_among_numbers_is_reported_and_a_numbered_head_is_a_tag():
    records = [
        {"atoms": bulk("Cu"), "gap": gap, "head": head} for gap, head in ((1.5, "0"), ("failed", "dft"))
    ]
    with pytest.warns(UserWarning, match="1: 'gap' holds a word"):
        structures = load(records)
    assert structures.tags == {"head": ["0", "dft"], "gap": ["", "failed"]}
