//! A loaded PTX module: its variables, and its kernels, which are decoded when they are first asked for.

use std::{
    alloc::{Layout, alloc_zeroed, dealloc},
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock},
};

use crate::{
    Allocation, Contents, Fault, FaultKind, Kernel,
    execute::function_address,
    ptx::{self, Operand, Space, Unit, Variable},
};

/// Between variables, so that an overrun of one does not land in the next.
const GAP_BYTES: u64 = 4096;

/// A parsed module, with its variables in memory.
pub struct Module {
    image: Arc<Image>,
    /// One for each function.
    kernels: Vec<OnceLock<Result<Arc<Kernel>, Fault>>>,
}

/// What a module's kernels share.
pub(crate) struct Image {
    pub unit: Unit,
    pub functions: HashMap<String, usize>,
    /// Of the global and constant variables.
    pub addresses: HashMap<String, Range<u64>>,
    /// The same, by address.
    pub allocations: Vec<Arc<Allocation>>,
    _storage: Storage,
}

impl Module {
    /// Reads the PTX, and gives its variables their first values.
    pub fn parse(text: &str) -> Result<Self, Fault> {
        Self::load(ptx::parse(text)?)
    }

    /// The same for modules that were compiled apart.
    pub fn link(texts: &[String]) -> Result<Self, Fault> {
        Self::load(ptx::link(texts)?)
    }

    fn load(unit: Unit) -> Result<Self, Fault> {
        let functions = unit.functions.iter().enumerate().map(|(index, found)| (found.name.clone(), index)).collect();
        let stored: Vec<&Variable> = unit.variables.iter().filter(|found| found.space != Space::Shared).collect();
        let storage = Storage::zeroed(stored.iter().map(|found| found.bytes + found.alignment + GAP_BYTES).sum())?;
        let mut addresses = HashMap::new();
        let mut allocations = Vec::new();
        let mut end = storage.start;
        for variable in &stored {
            let start = (end + GAP_BYTES).next_multiple_of(variable.alignment);
            end = start + variable.bytes;
            addresses.insert(variable.name.clone(), start..end);
            let contents = if variable.space == Space::Constant { Contents::ReadOnly } else { Contents::Initialised };
            let name = format!("`{}`", plain_name(&variable.name));
            // SAFETY: it lies in the storage, which the image keeps for as long as any of its kernels lives.
            allocations.push(Arc::new(unsafe { Allocation::new(start, variable.bytes, name, contents) }));
        }
        for (variable, allocation) in stored.iter().zip(&allocations) {
            let bytes = initial_bytes(variable, &addresses, &functions);
            // SAFETY: the parser makes a variable at least as large as its initialiser, and nothing else uses it yet.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), allocation.start as *mut u8, bytes.len()) }
        }
        let kernels = unit.functions.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { image: Arc::new(Image { unit, functions, addresses, allocations, _storage: storage }), kernels })
    }

    /// 90 for `.target sm_90`.
    pub fn architecture(&self) -> u32 {
        self.image.unit.architecture
    }

    /// As the PTX has them, which is mangled.
    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.image.unit.functions.iter().filter(|function| function.is_kernel).map(|function| function.name.as_str())
    }

    /// The kernel of this mangled name, if there is one.
    pub fn kernel(&self, name: &str) -> Option<Result<Arc<Kernel>, Fault>> {
        let index = *self.image.functions.get(name).filter(|&&index| self.image.unit.functions[index].is_kernel)?;
        Some(self.kernels[index].get_or_init(|| Kernel::link(self.image.clone(), index).map(Arc::new)).clone())
    }

    /// The host addresses of a global or constant variable.
    pub fn variable(&self, name: &str) -> Option<Range<u64>> {
        self.image.addresses.get(name).cloned()
    }
}

fn initial_bytes(
    variable: &Variable,
    addresses: &HashMap<String, Range<u64>>,
    functions: &HashMap<String, usize>,
) -> Vec<u8> {
    // What the module only declares, such as a pure virtual function, gets a null address.
    let address = |name: &str| match addresses.get(name) {
        Some(range) => range.start,
        None => functions.get(name).map_or(0, |&index| function_address(index)),
    };
    fn value(operand: &Operand, variable: &Variable, address: &dyn Fn(&str) -> u64) -> u64 {
        match operand {
            Operand::Name(name) => address(name),
            Operand::Offset(base, offset) => value(base, variable, address).wrapping_add(*offset),
            Operand::Masked(mask, inner) => (value(inner, variable, address) & mask) >> (mask.trailing_zeros() % 64),
            literal => literal.literal(variable.element).unwrap_or(0),
        }
    }
    let bytes = |operand| u128::from(value(operand, variable, &address)).to_le_bytes();
    variable
        .initial
        .iter()
        .flat_map(|operand| bytes(operand).into_iter().take(variable.element.bytes() as usize))
        .collect()
}

/// A symbol as its source has it, with its namespaces and without its parameters.
pub(crate) fn demangled(symbol: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let parsed = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    parsed.and_then(|parsed| parsed.demangle(&options).ok()).unwrap_or_else(|| symbol.into())
}

/// A variable's own name, without the function or the namespace that it is in.
pub(crate) fn plain_name(symbol: &str) -> String {
    // A function's static variable ends its symbol as `E`, a length, and that many letters.
    let local = symbol.match_indices('E').filter(|_| symbol.starts_with("_ZZ")).find_map(|(at, _)| {
        let rest = &symbol[at + 1..];
        let name = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let (name, suffix) = name.split_at_checked(rest[..rest.len() - name.len()].parse().ok()?)?;
        suffix.chars().all(|letter| letter.is_ascii_digit() || "_$".contains(letter)).then_some(name)
    });
    local.map_or_else(|| demangled(symbol).rsplit("::").next().unwrap_or(symbol).to_owned(), str::to_owned)
}

/// Zeroed memory that kernels write to by address.
struct Storage {
    start: u64,
    layout: Layout,
}

impl Storage {
    fn zeroed(bytes: u64) -> Result<Self, Fault> {
        let refusal = || Fault::new(FaultKind::Unsupported, format!("no memory for {bytes} bytes of variables"));
        let layout = Layout::array::<u8>(bytes.max(1) as usize).map_err(|_| refusal())?;
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(layout) } as u64;
        (start != 0).then(|| Self { start, layout }).ok_or_else(refusal)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and no kernel is left to use it.
        unsafe { dealloc(self.start as *mut u8, self.layout) }
    }
}
