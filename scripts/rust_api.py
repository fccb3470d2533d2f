"""Turns rustdoc's JSON for a crate into Rust code that uses all of its public API.

The code calls each function, reads each field, builds and matches each variant, implements each
trait and relies on each implementation. So the compiler judges whether a later crate is compatible.
It reads the JSON of Rust 1.95, and fails on a kind of item or type that it does not know.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

Json = Any

_UNSTABLE = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}


def uses(crate: Json) -> str:
    return "".join(f"{line}\n" for line in _Crate(crate).lines())


def _angled(parts: Iterable[str]) -> str:
    return f"<{inside}>" if (inside := ", ".join(parts)) else ""


def _variant(tagged: Json) -> tuple[str, Json]:
    return (tagged, None) if isinstance(tagged, str) else next(iter(tagged.items()))


def _is_exhaustive(item: Json) -> bool:
    return "non_exhaustive" not in item["attrs"]


class _Crate:
    def __init__(self, crate: Json) -> None:
        self.crate = crate
        self.exports = sorted(self.exported(self.item(crate["root"]), "stepkeep"))
        self.paths = {id: path for path, id in reversed(self.exports)}
        self.names: defaultdict[str, int] = defaultdict(int)
        self.self_type = "Self"
        self.elided = "'_"
        """What a lifetime that was left out stands for."""

    def item(self, id: int) -> Json:
        return self.crate["index"].get(str(id))

    def exported(self, module: Json, prefix: str) -> Iterator[tuple[str, int]]:
        for item in map(self.item, module["inner"]["module"]["items"]):
            use = item["inner"].get("use")
            name, id = (use["name"], use["id"]) if use else (item["name"], item["id"])
            if (target := self.item(id)) and "module" in target["inner"]:
                below = prefix if use and use["is_glob"] else f"{prefix}::{name}"
                yield from self.exported(target, below)
            else:
                yield f"{prefix}::{name}", id

    def lines(self) -> Iterator[str]:
        for path, id in self.exports:
            item = self.item(id)
            if item is None or self.paths[id] != path:
                yield f"use {path} as _;"
                continue
            kind, inner = _variant(item["inner"])
            yield from getattr(self, f"use_{kind}")(path, item, inner)
            yield from self.use_impls(path, inner.get("impls") or inner.get("implementations", []))

    # Each kind of item.

    def use_function(self, path: str, item: Json, inner: Json) -> Iterator[str]:
        yield self.call(path, path, inner, [])

    def use_constant(self, path: str, item: Json, inner: Json) -> Iterator[str]:
        yield f"const _: {self.type(inner['type'])} = {path};"

    def use_type_alias(self, path: str, item: Json, inner: Json) -> Iterator[str]:
        own, generics = self.applied(path, inner), [inner["generics"]]
        yield self.function(path, generics, f"(x: {own}) -> {self.type(inner['type'])}", "x")

    def use_struct(self, path: str, item: Json, inner: Json) -> Iterator[str]:
        yield from self.use_fields(path, self.applied(path, inner), [inner["generics"]], item)

    def use_enum(self, path: str, item: Json, inner: Json) -> Iterator[str]:
        own, generics = self.applied(path, inner), [inner["generics"]]
        variants = {f"{path}::{v['name']}": v for v in map(self.item, inner["variants"])}
        for name, variant in variants.items():
            yield from self.use_fields(name, own, generics, variant)
        if _is_exhaustive(item):
            arms = " | ".join(f"{name} {{ .. }}" for name in variants)
            yield self.function(path, generics, f"(x: {own})", f"let ({arms}) = x;")

    def use_fields(self, path: str, own: str, generics: list[Json], item: Json) -> Iterator[str]:
        """Takes a struct or a variant apart, and puts it together again if a user can."""
        shape, inner = _variant(_variant(item["inner"])[1]["kind"])
        ids = inner["fields"] if isinstance(inner, dict) else inner or []
        self.self_type = own
        fields = [self.item(id) for id in ids if id is not None]
        body = "".join(
            f"let _: {self.type(f['inner']['struct_field'])} = f{n}; " for n, f in enumerate(fields)
        )
        names = [f"f{n}" for n in range(len(fields))]
        named = [f"{field['name']}: {name}" for field, name in zip(fields, names, strict=True)]
        is_hidden = None in ids or (isinstance(inner, dict) and inner["has_stripped_fields"])
        if is_hidden or not _is_exhaustive(item):
            pattern = f"{path} {{ {', '.join([*named, '..'])} }}"
        else:
            pattern = path + (
                f"({', '.join(names)})" if shape == "tuple" else f" {{ {', '.join(named)} }}"
            ) * (inner is not None)
            body += f"let _: {own} = {pattern}; "
        yield self.function(path, generics, f"(x: {own})", f"if let {pattern} = x {{ {body}}}")

    def use_trait(self, path: str, item: Json, inner: Json) -> Iterator[str]:
        own, generics = self.applied(path, inner), inner["generics"]
        members = [(m["name"], *_variant(m["inner"])) for m in map(self.item, inner["items"])]
        bound = {"params": [], "where_predicates": [], "more": f"Own: {own}"}
        self.self_type = "Own"
        for name, kind, member in members:
            if kind == "function":
                yield self.call(
                    f"{path}::{name}", f"<Own as {own}>::{name}", member, [generics, bound]
                )
        if inner["is_dyn_compatible"] and all(kind == "function" for _, kind, _ in members):
            yield self.function(path, [generics], f"(x: &dyn {own})", "")
        if any(
            self.is_private(b["trait_bound"]["trait"])
            for b in inner["bounds"]
            if "trait_bound" in b
        ):
            return
        self.self_type = "Self"
        # Once with only what is required, and once with everything.
        for overrides in False, True:
            parts = []
            for name, kind, member in members:
                if kind == "assoc_type":
                    parts.append(f"type {name} = ();")
                elif overrides or not member["has_body"]:
                    inputs = [
                        f"{'self' if n == 'self' else '_'}: {self.type(t)}"
                        for n, t in member["sig"]["inputs"]
                    ]
                    params, where = self.generics([member["generics"]])
                    signature = f"{params}({', '.join(inputs)}){self.output(member['sig'])}{where}"
                    parts.append(f"fn {name}{signature} {{ loop {{}} }}")
            params, where = self.generics([generics])
            name = self.name(path)
            yield f"struct {name}; impl{params} {own} for {name}{where} {{ {' '.join(parts)} }}"

    def use_impls(self, path: str, ids: list[int]) -> Iterator[str]:
        traits: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for impl in (self.item(id)["inner"]["impl"] for id in ids):
            trait, members = impl["trait"], [self.item(id) for id in impl["items"]]
            if impl["blanket_impl"] or impl["is_negative"] or self.is_private(impl):
                continue
            self.self_type = own = self.type(impl["for"])
            if trait is None:
                for member in members:
                    name, (kind, inner) = member["name"], _variant(member["inner"])
                    if kind == "function":
                        yield self.call(
                            f"{path}::{name}", f"<{own}>::{name}", inner, [impl["generics"]]
                        )
                    else:
                        yield f"const _: {self.type(inner['type'])} = <{own}>::{name};"
            elif trait["path"].rpartition("::")[2] not in _UNSTABLE:
                types = [(m["name"], m["inner"].get("assoc_type")) for m in members]
                equal = [f"{name} = {self.type(t['type'])}" for name, t in types if t]
                traits[own, *self.generics([impl["generics"]])].append(self.path(trait, equal))
        for (own, params, where), bounds in traits.items():
            head = f"fn {self.name(path)}{params}(x: {own}) -> impl {' + '.join(sorted(bounds))}"
            yield head.replace("'_", "'static") + f"{where} {{ x }}"

    # Functions.

    def call(self, path: str, callee: str, function: Json, outer: list[Json]) -> str:
        inputs, generics = function["sig"]["inputs"], [*outer, function["generics"]]
        types = [self.type(type) for _, type in inputs]
        if inputs and inputs[0][0] == "self" and types[0].startswith("&'_"):
            # Outside an `impl`, the result would not borrow from `self` by itself.
            types[0], self.elided = types[0].replace("'_", "'own", 1), "'own"
        output = self.output(function["sig"])
        if self.elided == "'own":
            generics.append({"params": [], "where_predicates": [], "more": "'own"})
        self.elided = "'_"
        given = [p for p in self.parameters(function["generics"]) if not p.startswith("'")]
        names = [f"a{number}" for number in range(len(types))]
        signature = f"({', '.join(map('{}: {}'.format, names, types))}){output}"
        body = f"{callee}{'::' * bool(given)}{_angled(given)}({', '.join(names)})"
        line = self.function(path, generics, signature, body)
        return f"const {line}" if function["header"]["is_const"] else line

    def function(self, path: str, generics: list[Json], signature: str, body: str) -> str:
        params, where = self.generics(generics)
        return f"fn {self.name(path)}{params}{signature}{where} {{ {body} }}"

    def name(self, path: str) -> str:
        name = path.removeprefix("stepkeep::").replace("::", "_")
        self.names[name] += 1
        return f"{name}_{self.names[name]}"

    def output(self, signature: Json) -> str:
        return f" -> {self.type(signature['output'])}" if signature["output"] else ""

    # Types.

    def is_private(self, node: Json) -> bool:
        """Whether this names something of the crate's that a user cannot name."""
        if not isinstance(node, dict):
            return isinstance(node, list) and any(map(self.is_private, node))
        if "path" in node and node["id"] not in self.paths:
            origin = self.crate["paths"].get(str(node["id"]))
            if origin is None or origin["crate_id"] == 0:
                return True
        return self.is_private(list(node.values()))

    def parameters(self, generics: Json) -> list[str]:
        return [
            p["name"]
            for p in generics["params"]
            if not p["kind"].get("type", {}).get("is_synthetic")
        ]

    def applied(self, path: str, inner: Json) -> str:
        return path + _angled(self.parameters(inner["generics"]))

    def generics(self, all: list[Json]) -> tuple[str, str]:
        """The parameters, and the `where` clause."""
        params, where = [generics["more"] for generics in all if "more" in generics], []
        for generics in all:
            for param in generics["params"]:
                name, (kind, inner) = param["name"], _variant(param["kind"])
                if kind == "const":
                    params.append(f"const {name}: {self.type(inner['type'])}")
                elif not inner.get("is_synthetic"):
                    bounds = (
                        self.bounds(inner["bounds"])
                        if kind == "type"
                        else " + ".join(inner["outlives"])
                    )
                    params.append(f"{name}: {bounds}" if bounds else name)
            for predicate in generics["where_predicates"]:
                inner = predicate["bound_predicate"]
                where.append(f"{self.type(inner['type'])}: {self.bounds(inner['bounds'])}")
        params.sort(key=lambda param: not param.startswith("'"))
        return _angled(params), f" where {', '.join(where)}" if where else ""

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(map(self.bound, bounds))

    def bound(self, bound: Json) -> str:
        match _variant(bound):
            case "outlives", lifetime:
                return self.lifetime(lifetime)
            case "use", captured:
                return f"use<{', '.join(self.lifetime(_variant(c)[1]) for c in captured)}>"
            case _, inner:
                binder = _angled(p["name"] for p in inner["generic_params"])
                maybe = "?" * (inner.get("modifier") == "maybe")
                return f"{binder and f'for{binder} '}{maybe}{self.path(inner['trait'])}"

    def lifetime(self, name: str | None) -> str:
        return self.elided if name in (None, "'_") else str(name)

    def path(self, path: Json, more: Iterable[str] = ()) -> str:
        if (name := self.paths.get(path["id"])) is None:
            crate, *modules, last = self.crate["paths"][str(path["id"])]["path"]
            # Where a foreign item is defined is often private.
            match crate:
                case "core" | "alloc" | "std":
                    name = "::".join(["std", *modules[: 1 + ("atomic" in modules)], last])
                case "serde_core":
                    name = f"serde::{modules[0]}::{last}"
                case _:
                    name = f"{crate}::{last}"
        kind, inner = _variant(path["args"] or "none")
        if kind == "parenthesized":
            elided, self.elided = self.elided, "'_"
            name += f"({', '.join(map(self.type, inner['inputs']))}){self.output(inner)}"
            self.elided = elided
            return name
        args = []
        for kind, arg in map(_variant, inner["args"] if inner else []):
            args.append(self.lifetime(arg) if kind == "lifetime" else self.type(arg))
        for constraint in inner["constraints"] if inner else []:
            kind, bound = _variant(constraint["binding"])
            right = (
                f" = {self.type(bound['type'])}"
                if kind == "equality"
                else f": {self.bounds(bound)}"
            )
            args.append(constraint["name"] + right)
        return name + _angled([*args, *more])

    def type(self, type: Json) -> str:
        match _variant(type):
            case "generic", "Self":
                return self.self_type
            case "generic" | "primitive", name:
                return "!" if name == "never" else str(name)
            case "resolved_path", path:
                return self.path(path)
            case "tuple", types:
                return f"({', '.join(map(self.type, types))}{',' * (len(types) == 1)})"
            case "slice", element:
                return f"[{self.type(element)}]"
            case "array", array:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case "borrowed_ref", to:
                target = self.type(to["type"])
                target = f"({target})" if target.startswith(("dyn ", "impl ")) else target
                return f"&{self.lifetime(to['lifetime'])} {'mut ' * to['is_mutable']}{target}"
            case "impl_trait", bounds:
                return f"impl {self.bounds(bounds)}"
            case "dyn_trait", dyn:
                bounds = [{"trait_bound": trait} for trait in dyn["traits"]]
                if dyn["lifetime"]:
                    bounds.append({"outlives": dyn["lifetime"]})
                return f"dyn {self.bounds(bounds)}"
            case "qualified_path", path:
                own, trait = self.type(path["self_type"]), path["trait"]
                return (
                    f"<{own} as {self.path(trait)}>::{path['name']}"
                    if trait["path"]
                    else f"{own}::{path['name']}"
                )
        raise NotImplementedError(type)
