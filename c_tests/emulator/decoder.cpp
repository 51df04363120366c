#include "decoder.hpp"

#include <algorithm>
#include <cstring>

// Kernels call only leaf functions, so all calls pass values in the same places of local memory:
// the result, and then each argument.
constexpr size_t CALL_SLOT_BYTES = 64;
constexpr size_t CALL_SLOTS = 8;

static size_t round_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit * unit;
}

static std::optional<Type> type_of(const std::string &part) {
    if (part == "pred") {
        return Type{'b', 1};
    }
    if (part.size() > 1 && strchr("bsuf", part[0]) && isdigit(part[1])) {
        return Type{part[0], atoi(&part[1])};
    }
    return {};
}

Kernel Decoder::decode(const Ptx &ptx, const std::string &name, Variables &variables) {
    Decoder decoder;
    Kernel &kernel = decoder.kernel_;
    const Function &entry = ptx.functions.at(name);
    kernel.name = name;
    kernel.param_bytes = atol(&entry.head[entry.head.find('[') + 1]);
    kernel.max_threads = atol(&entry.head[entry.head.find(' ', entry.head.find(".maxntid"))]);
    if (const size_t at = entry.head.find(".reqnctapercluster"); at != std::string_view::npos) {
        kernel.cluster_blocks = atol(&entry.head[entry.head.find(' ', at)]);
    }
    kernel.local_bytes = CALL_SLOTS * CALL_SLOT_BYTES;
    kernel.dynamic_shared_start = SHARED_START;
    decoder.symbols_[name + "_param_0"] = {Space::PARAM, 0};
    decoder.link_ = decoder.allocate(false);

    std::vector<std::string> names{name};
    for (const auto &[callee, function] : ptx.functions) {
        if (function.head.starts_with("\n.func") && entry.body.find(callee) != std::string::npos) {
            names.push_back(callee);
        }
    }
    std::vector<std::vector<Statement>> bodies;
    for (const std::string &function : names) {
        bodies.push_back(statements_of(ptx.functions.at(function).body));
        for (const Statement &statement : bodies.back()) {
            if (statement.text.starts_with(".shared") || statement.text.starts_with(".local")) {
                decoder.place(Declaration(statement.text));
            }
        }
    }
    // Dynamic shared memory comes after all that is static.
    std::vector<Declaration> declared = ptx.variables;
    std::ranges::stable_partition(declared, [](auto &variable) { return !variable.is_extern; });
    for (const Declaration &variable : declared) {
        const std::string &symbol = variable.names[0];
        auto uses = [&](auto &f) { return ptx.functions.at(f).body.find(symbol) != symbol.npos; };
        if (std::ranges::none_of(names, uses)) {
            continue;
        }
        if (variable.space == "shared") {
            decoder.place(variable);
            continue;
        }
        std::vector<uint8_t> &bytes =
            variables.try_emplace(symbol, variable.initial_bytes).first->second;
        bytes.resize(variable.bytes);
        const auto start = reinterpret_cast<uint64_t>(bytes.data());
        decoder.symbols_[symbol] = {Space::GLOBAL, start};
        kernel.globals.push_back({start, start + bytes.size()});
    }

    for (size_t f = 0; f < names.size(); f++) {
        decoder.add_function(names[f], bodies[f]);
    }
    for (const auto &[index, label] : decoder.jumps_) {
        kernel.code[index].target = decoder.labels_.at(label);
    }
    return std::move(kernel);
}

void Decoder::place(const Declaration &variable) {
    const bool is_shared = variable.space == "shared";
    size_t &end = is_shared ? kernel_.dynamic_shared_start : kernel_.local_bytes;
    end = round_up(end, variable.alignment);
    symbols_[variable.names[0]] = {is_shared ? Space::SHARED : Space::LOCAL, end};
    end += variable.bytes;
}

void Decoder::add_function(const std::string &name, const std::vector<Statement> &statements) {
    scopes_.assign(1, {});
    labels_[name] = kernel_.code.size();
    for (const auto &[kind, text] : statements) {
        if (kind == Statement::OPEN_SCOPE) {
            scopes_.emplace_back();
        } else if (kind == Statement::CLOSE_SCOPE) {
            scopes_.pop_back();
        } else if (kind == Statement::LABEL) {
            labels_[text] = kernel_.code.size();
        } else if (text.starts_with(".reg")) {
            const Declaration registers(text);
            for (const std::string &each : registers.names) {
                scopes_.back().declared[each] = registers.element_bytes == 8;
            }
        } else if (kind == Statement::INSTRUCTION) {
            try {
                add_instruction(text, name);
            } catch (const std::exception &error) {
                throw Fault("cannot emulate `" + text + "`: " + error.what());
            }
        }
    }
}

void Decoder::add_instruction(std::string_view text, const std::string &function) {
    kernel_.texts.emplace_back(text);
    Instruction &instruction = kernel_.code.emplace_back();
    auto take_word = [&] {
        size_t start = text.find_first_not_of(" \t");
        size_t end = std::min(text.find_first_of(" \t\n", start), text.size());
        std::string word(text.substr(start, end - start));
        text.remove_prefix(end);
        return word;
    };
    if (text[0] == '@') {
        const std::string guard = take_word();
        instruction.is_guarded = true;
        instruction.guard_is_negated = guard[1] == '!';
        instruction.guard = value(guard.substr(1 + instruction.guard_is_negated));
    }
    parts = split(take_word(), ".");
    operands = split_operands(text);
    types.clear();
    for (const std::string &part : parts) {
        if (std::optional<Type> type = type_of(part)) {
            types.push_back(*type);
        }
    }

    const size_t index = kernel_.code.size() - 1;
    if (is("bra")) {
        instruction.flow = Instruction::JUMP;
        jumps_.emplace_back(index, operands[0]);
    } else if (is("call") && function == kernel_.name) {
        instruction.flow = Instruction::JUMP;
        jumps_.emplace_back(index, operands[operands[0][0] == '(']);
        instruction.action = [link = link_, index](Warp &warp, Mask lanes) {
            for_lanes(lanes, [&](int lane) { warp.set(link, lane, index + 1); });
        };
    } else if (is("ret") || is("exit")) {
        const bool returns = is("ret") && function != kernel_.name;
        instruction.flow = returns ? Instruction::RETURN : Instruction::EXIT;
        instruction.link = link_;
    } else {
        for (auto family :
             {decode_memory, decode_collective, decode_mma, decode_conversion, decode_arithmetic}) {
            if ((instruction.action = family(*this))) {
                return;
            }
        }
        throw Fault("no such instruction");
    }
}

bool Decoder::has(std::string_view modifier) const {
    return std::ranges::find(parts, modifier) != parts.end();
}

Space Decoder::space() const {
    return has("shared") || has("shared::cta") ? Space::SHARED
           : has("global")                     ? Space::GLOBAL
           : has("local")                      ? Space::LOCAL
           : has("param")                      ? Space::PARAM
                                               : Space::GENERIC;
}

Operand Decoder::allocate(bool wide) {
    const Operand operand{uint32_t(kernel_.register_bytes), false, wide};
    kernel_.register_bytes += LANES * (wide ? 8 : 4);
    return operand;
}

Operand Decoder::constant(uint64_t bits, bool wide) {
    std::vector<uint64_t> &pool = kernel_.constants;
    const Operand fresh{uint32_t(pool.size() * sizeof bits), true, wide};
    const auto [entry, is_new] = constants_.try_emplace({bits, wide}, fresh);
    if (is_new) {
        pool.insert(pool.end(), wide ? LANES : LANES / 2,
                    wide ? bits : bits << 32 | uint32_t(bits));
    }
    return entry->second;
}

std::optional<Operand> Decoder::find_register(const std::string &name) {
    const std::string range = name.substr(0, name.find_last_not_of("0123456789") + 1) + "<";
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
        for (const std::string &key : {name, range}) {
            if (auto declared = scope->declared.find(key); declared != scope->declared.end()) {
                const auto [entry, is_new] = scope->used.try_emplace(name);
                return is_new ? entry->second = allocate(declared->second) : entry->second;
            }
        }
    }
    if (name[0] == '%') {
        const auto [entry, is_new] = kernel_.special_registers.try_emplace(name);
        return is_new ? entry->second = allocate(false) : entry->second;
    }
    return {};
}

std::optional<Decoder::Symbol> Decoder::find_symbol(const std::string &name) const {
    if (auto found = symbols_.find(name); found != symbols_.end()) {
        return found->second;
    }
    if (name.ends_with("retval0")) {
        return Symbol{Space::LOCAL, 0};
    }
    if (name.starts_with("param") || name.find("_param_") != name.npos) {
        return Symbol{Space::LOCAL, (name.back() - '0' + 1) * CALL_SLOT_BYTES};
    }
    return {};
}

Operand Decoder::value(const std::string &text, bool wide) {
    if (text == "_") {
        return allocate(wide);
    }
    if (text.starts_with("0f") || text.starts_with("0d") || text.starts_with("0F")) {
        return constant(std::stoull(text.substr(2), nullptr, 16), wide);
    }
    if (isdigit(text.at(0)) || text[0] == '-') {
        return constant(std::stoull(text, nullptr, 0), wide);
    }
    if (std::optional<Operand> found = find_register(text)) {
        return *found;
    }
    return constant(find_symbol(text).value().address, wide);
}

std::vector<Operand> Decoder::elements(size_t index, bool wide) {
    std::vector<Operand> result;
    for (const std::string &element : split(operands.at(index), "{},|")) {
        result.push_back(value(element, wide));
    }
    return result;
}

Address Decoder::address(size_t index, Space space) {
    const std::vector<std::string> terms = split(operands.at(index), "[]+");
    const std::optional<Symbol> symbol = find_symbol(terms.at(0));
    return {symbol ? symbol->space : space, value(terms[0], true),
            terms.size() > 1 ? std::stoll(terms[1], nullptr, 0) : 0};
}

void Decoder::make_collective(const std::string &members) {
    kernel_.code.back().flow = Instruction::COLLECTIVE;
    kernel_.code.back().members = value(members);
}
