//! Gathers a kernel's functions, lays out their variables, and decodes them into one program.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use lltm_protocol::{LINE_BYTES, trace::Role};

use super::{
    address_space::{MOST_SHARED_ARRAYS, shared_address},
    decoder::Decoder,
    flow,
    poisoning::Flow,
    program::{Action, Operation, Origin, Program, Routine, SharedArray, SharedExtent},
    registers::{Slot, Width},
    rows, tracing,
};
use crate::{
    Fault, FaultKind,
    checks::Provenances,
    module::{Image, plain_name},
    ptx::{Declared, Function, Opcode, Operand, Space, Variable},
};

/// A card's own limits.
const MOST_PARAMETER_BYTES: u64 = 32 << 10;
const MOST_SHARED_BYTES: u64 = 48 << 10;
const MOST_LOCAL_BYTES: u64 = 512 << 10;

pub struct Linker<'a> {
    pub image: &'a Image,
    pub program: Program,
    /// The predicate that `.cc` instructions pass their carry in.
    pub carry: Slot,
    /// The module's functions, in the order of the program's routines.
    pub linked: Vec<usize>,
    constants: HashMap<(Width, u64), Slot>,
    /// By the variable's own address, since two functions' variables may share a name.
    shared_addresses: HashMap<*const Variable, u64>,
}

/// What the decoder needs to know of the function in hand.
pub struct Layout<'a> {
    pub function: &'a Function,
    pub slot_of: HashMap<u32, Slot>,
    pub frame: Slot,
    pub frame_bytes: u32,
    /// For each variable: its place in the frame, or among a kernel's parameters. A shared one has none.
    pub places: Vec<Range<u32>>,
    pub provenances: Provenances,
    /// The registers whose values a compare-and-swap expects.
    pub expected_by_swaps: HashSet<u32>,
}

pub fn link(image: &Image, kernel: usize) -> Result<Program, Fault> {
    let mut program = Program::default();
    let carry = program.new_slot(Width::Predicate);
    let linked = callees_first(image, kernel);
    let constants = HashMap::new();
    let shared_addresses = HashMap::new();
    let mut linker = Linker { image, program, carry, linked: linked.clone(), constants, shared_addresses };
    linker.place_shared_memory()?;
    linked.into_iter().try_for_each(|function| linker.add(function))?;
    linker.program.has_signals |= linker.program.sites.iter().any(|site| site.scope.is_some() && site.may_be_global());
    linker.program.leaders = tracing::leaders(&linker.program);
    Ok(linker.program)
}

/// Lanes in a callee are then behind those that have returned from it, and run first.
fn callees_first(image: &Image, kernel: usize) -> Vec<usize> {
    let functions = &image.unit.functions;
    let callees = |function: &Function| {
        let mut found = Vec::new();
        for call in function.instructions.iter().filter(|instruction| instruction.opcode == Opcode::Call) {
            let Some(Operand::Name(name)) = call.operands.iter().find(|operand| matches!(operand, Operand::Name(_)))
            else {
                continue;
            };
            match function.find(call.scope, name) {
                Some(Declared::Register { .. }) => found.extend(0..functions.len()),
                _ => found.extend(image.functions.get(name)),
            }
        }
        found.retain(|&index| !functions[index].is_kernel);
        found.into_iter()
    };
    let mut order = Vec::new();
    let mut seen = vec![false; functions.len()];
    let mut path = vec![(kernel, callees(&functions[kernel]))];
    while let Some((caller, rest)) = path.last_mut() {
        match rest.find(|&callee| !std::mem::replace(&mut seen[callee], true)) {
            Some(callee) => path.push((callee, callees(&functions[callee]))),
            None => {
                order.push(*caller);
                path.pop();
            }
        }
    }
    order
}

fn too_large(what: &str, function: &Function, limit: u64) -> Fault {
    Fault::new(FaultKind::Malformed, format!("{} has more than {limit} bytes of {what}", function.name))
}

impl<'a> Linker<'a> {
    pub fn constant(&mut self, width: Width, bits: u64) -> Slot {
        *self.constants.entry((width, bits)).or_insert_with(|| {
            let slot = self.program.new_slot(width);
            self.program.constants.push((slot, bits));
            slot
        })
    }

    /// Places the static arrays that the kernel's functions name, and dynamic shared memory after them.
    fn place_shared_memory(&mut self) -> Result<(), Fault> {
        let unit = &self.image.unit;
        let outer = unit.variables.iter().filter(|variable| variable.space == Space::Shared);
        let outer: HashMap<&str, &Variable> = outer.map(|variable| (&*variable.name, variable)).collect();
        let mut named = Vec::new();
        for function in self.linked.iter().map(|&index| &unit.functions[index]) {
            for instruction in &function.instructions {
                let mut note = |name: &str| match function.find(instruction.scope, name) {
                    Some(Declared::Variable(index)) => named.push(&function.variables[index]),
                    Some(_) => {}
                    None => named.extend(outer.get(name)),
                };
                instruction.operands.iter().for_each(|operand| operand.visit_names(&mut note));
            }
        }
        let mut alignment = LINE_BYTES;
        for variable in named.into_iter().filter(|variable| variable.space == Space::Shared) {
            if variable.is_extern {
                alignment = alignment.max(variable.alignment);
            } else {
                self.shared_variable(variable)?;
            }
        }
        self.program.dynamic_shared_offset = self.program.static_shared_bytes.next_multiple_of(alignment as u32);
        Ok(())
    }

    /// A shared array gets its place when it is first named, so that a kernel pays only for those that it uses.
    pub fn shared_variable(&mut self, variable: &Variable) -> Result<u64, Fault> {
        if variable.is_extern {
            let extent = SharedExtent::Dynamic { offset: self.program.dynamic_shared_offset };
            return self.shared_array("dynamic shared memory".into(), extent);
        }
        if let Some(&address) = self.shared_addresses.get(&std::ptr::from_ref(variable)) {
            return Ok(address);
        }
        let offset = u64::from(self.program.static_shared_bytes).next_multiple_of(variable.alignment);
        if offset + variable.bytes > MOST_SHARED_BYTES {
            let cause = format!("a kernel has too much static shared memory: a card takes {MOST_SHARED_BYTES} bytes");
            return Err(Fault::new(FaultKind::Malformed, cause));
        }
        self.program.static_shared_bytes = (offset + variable.bytes) as u32;
        let extent = SharedExtent::Static { offset: offset as u32, bytes: variable.bytes as u32 };
        let address = self.shared_array(format!("shared array `{}`", plain_name(&variable.name)), extent)?;
        self.shared_addresses.insert(variable, address);
        Ok(address)
    }

    pub fn shared_array(&mut self, name: String, extent: SharedExtent) -> Result<u64, Fault> {
        let arrays = &mut self.program.shared_arrays;
        let index = arrays.iter().position(|array| array.extent == extent).unwrap_or(arrays.len());
        if index == MOST_SHARED_ARRAYS {
            let cause = format!("the emulator takes at most {MOST_SHARED_ARRAYS} shared arrays in a kernel");
            return Err(Fault::new(FaultKind::Unsupported, cause));
        }
        if index == arrays.len() {
            arrays.push(SharedArray { name, extent });
        }
        Ok(shared_address(index, extent))
    }

    fn add(&mut self, index: usize) -> Result<(), Fault> {
        let function = &self.image.unit.functions[index];
        let blocks = flow::ordered_blocks(function);
        let rows::Assignment { slot_of, mut slots } = rows::assign(function, &blocks, &mut self.program);
        let frame = *slots.push_mut(self.program.new_slot(Width::Wide));
        let (places, frame_bytes) = lay_out(function)?;
        let places_of = |indices: &[usize]| indices.iter().map(|&index| places[index].clone()).collect::<Vec<_>>();
        let parameters = places_of(&function.parameters);
        let results = places_of(&function.results);
        let mut provenances = Provenances::default();
        if function.is_kernel {
            self.program.parameters = parameters.iter().map(|place| place.start as usize..place.end as usize).collect();
            provenances = Provenances::trace(function, &places, &mut self.program.pointer_offsets);
        }
        let entry = self.program.operations.len();
        self.program.routines.push(Routine { function: index, entry, frame, frame_bytes, parameters, results, slots });
        self.decode(
            &Layout {
                function,
                slot_of,
                frame,
                frame_bytes,
                places,
                provenances,
                expected_by_swaps: expected_by_swaps(function),
            },
            &blocks,
        )
    }

    fn decode(&mut self, layout: &Layout<'a>, blocks: &[flow::BasicBlock]) -> Result<(), Fault> {
        let first = self.program.operations.len();
        let mut origin =
            Origin { location: None, ptx_line: 0, is_in_kernels_module: false, role: Role::Other, only_reads: false };
        let mut pc_of = HashMap::new();
        let kernel = &self.image.unit.functions[self.linked[self.linked.len() - 1]];
        let is_in_kernels_module = layout.function.module == kernel.module;
        for (position, block) in blocks.iter().enumerate() {
            pc_of.insert(block.instructions.start, self.program.operations.len());
            for instruction in &layout.function.instructions[block.instructions.clone()] {
                let known_sites = self.program.sites.len();
                let (operation, flow) = Decoder::decode(self, layout, instruction)?;
                let role = tracing::role_of(instruction, self.program.sites[known_sites..].last());
                origin = Origin {
                    location: instruction.location,
                    ptx_line: instruction.ptx_line,
                    is_in_kernels_module,
                    role,
                    only_reads: instruction.opcode == Opcode::Ld,
                };
                self.push(operation, flow, origin);
            }
            origin = Origin { is_in_kernels_module: false, role: Role::Other, ..origin };
            let end = block.instructions.end;
            if block.instructions.is_empty() {
                let action = if layout.function.is_kernel { Action::Exit } else { Action::Return };
                self.push(Operation { guard: None, action }, Flow::default(), origin);
            } else if blocks.get(position + 1).is_none_or(|next| next.instructions.start != end) && block.falls_through
            {
                self.push(Operation { guard: None, action: Action::Jump(end) }, Flow::default(), origin);
            }
        }
        for operation in &mut self.program.operations[first..] {
            match &mut operation.action {
                Action::Branch(target) | Action::Jump(target) => *target = pc_of[target],
                Action::BranchTable(_, targets) => targets.iter_mut().for_each(|target| *target = pc_of[target]),
                _ => {}
            }
        }
        Ok(())
    }

    fn push(&mut self, operation: Operation, flow: Flow, origin: Origin) {
        self.program.flows.push(flow);
        self.program.operations.push(operation);
        self.program.origins.push(origin);
    }
}

/// A loop around a compare-and-swap starts from a plain read, and the swap fails if that was stale.
fn expected_by_swaps(function: &Function) -> HashSet<u32> {
    let ids = |instruction, operands: &[Operand]| {
        rows::registers_in(function, instruction, operands).into_iter().map(|(id, _)| id)
    };
    let swaps =
        function.instructions.iter().filter(|instruction| instruction.opcode == Opcode::Atom && instruction.has("cas"));
    let mut expected: HashSet<u32> =
        swaps.flat_map(|swap| ids(swap, swap.operands.get(2..3).unwrap_or_default())).collect();
    let mut known = 0;
    while std::mem::replace(&mut known, expected.len()) < expected.len() {
        for copy in function.instructions.iter().filter(|found| matches!(found.opcode, Opcode::Mov | Opcode::Cvt)) {
            if ids(copy, copy.operands.get(..1).unwrap_or_default()).any(|id| expected.contains(&id)) {
                expected.extend(ids(copy, copy.sources()));
            }
        }
    }
    expected
}

/// Each variable's place, and the size of the frame.
fn lay_out(function: &Function) -> Result<(Vec<Range<u32>>, u32), Fault> {
    let mut places = vec![0..0; function.variables.len()];
    let mut parameter_bytes = 0u64;
    let mut frame_bytes = 0u64;
    // Local arrays come last, so that an overrun leaves the frame.
    for space in [Space::Parameter, Space::Local] {
        for (index, variable) in function.variables.iter().enumerate().filter(|(_, found)| found.space == space) {
            let is_argument = function.is_kernel && function.parameters.contains(&index);
            let used = if is_argument { &mut parameter_bytes } else { &mut frame_bytes };
            let start = used.next_multiple_of(variable.alignment);
            *used = start + variable.bytes;
            places[index] = start as u32..*used as u32;
        }
    }
    if parameter_bytes > MOST_PARAMETER_BYTES {
        return Err(too_large("parameters", function, MOST_PARAMETER_BYTES));
    }
    if frame_bytes > MOST_LOCAL_BYTES {
        return Err(too_large("local memory", function, MOST_LOCAL_BYTES));
    }
    Ok((places, frame_bytes as u32))
}
