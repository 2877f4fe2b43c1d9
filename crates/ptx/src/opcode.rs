//! The table of opcodes, from chapter 9.7 of the PTX ISA manual.
//!
//! It also has the opcodes that the executor lacks, so that any instruction has a class and known operands.

/// The kind of work that an opcode does, which decides the unit of a multiprocessor that runs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    /// A sum, a product or an extreme. The instruction's type says whether of integers or of floats.
    Arithmetic,
    /// A quotient, a remainder or a root. Only the `.approx` forms are single machine instructions.
    Division,
    /// A transcendental function, which is always approximate.
    SpecialFunction,
    /// Logic, shifts and bit fields.
    Bitwise,
    /// A comparison, or a choice between values.
    Comparison,
    /// A conversion between types.
    Conversion,
    /// A copy between registers, or arithmetic on an address's state space.
    Move,
    /// A read of memory.
    Load,
    /// A write to memory.
    Store,
    /// An indivisible read and write of memory.
    Atomic,
    /// A copy that goes on while the thread does, or a wait for one.
    AsyncCopy,
    /// An access through the texture unit.
    Texture,
    /// An ordering of the thread's own accesses.
    Fence,
    /// An arrival at a barrier, or a wait for one.
    Barrier,
    /// An exchange between a warp's lanes.
    Warp,
    /// A product on the tensor cores, or a transfer of its fragments.
    Matrix,
    /// A change in what the thread runs next.
    Control,
    /// Advice to a cache, a scheduler or a profiler.
    Hint,
    /// None of those.
    Other,
}

/// Which operand an opcode writes. It reads all the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    /// None of them.
    Nothing,
    /// The first.
    First,
    /// The first, in the forms where that is not an address.
    FirstUnlessAddress,
    /// The first, in the forms with `.red`.
    FirstIfReduction,
    /// The first, in the forms where that is a list or a vector.
    FirstIfGroup,
}

macro_rules! opcodes {
    ($($class:ident { $($(#[$doc:meta])* $name:ident $mnemonic:literal $writes:ident,)* })*) => {
        /// An instruction's name up to its first dot.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Opcode {
            $($($(#[$doc])* $name,)*)*
            /// One that this table lacks. It is a fault only if it is reached.
            Unknown,
        }

        impl Opcode {
            /// The opcode that PTX spells so.
            pub fn named(mnemonic: &str) -> Self {
                match mnemonic {
                    $($($mnemonic => Self::$name,)*)*
                    _ => Self::Unknown,
                }
            }

            /// How PTX spells it.
            pub fn mnemonic(self) -> &'static str {
                match self {
                    $($(Self::$name => $mnemonic,)*)*
                    Self::Unknown => "unknown",
                }
            }

            /// The kind of work that it does.
            pub fn class(self) -> Class {
                match self {
                    $($(Self::$name)|* => Class::$class,)*
                    Self::Unknown => Class::Other,
                }
            }

            /// Which operand it writes.
            pub fn writes(self) -> Writes {
                match self {
                    $($(Self::$name => Writes::$writes,)*)*
                    Self::Unknown => Writes::FirstUnlessAddress,
                }
            }
        }
    };
}

opcodes! {
    Arithmetic {
        /// `d = a + b`.
        Add "add" First,
        /// `d = a + b + carry`.
        Addc "addc" First,
        /// `d = a - b`.
        Sub "sub" First,
        /// `d = a - (b + carry)`.
        Subc "subc" First,
        /// `d = a * b`; for integers its low half, its high half or all of it.
        Mul "mul" First,
        /// `d = a * b`, of the low 24 bits of each.
        Mul24 "mul24" First,
        /// `d = a * b + c`.
        Mad "mad" First,
        /// `d = a * b + c + carry`.
        Madc "madc" First,
        /// `d = a * b + c`, of the low 24 bits of `a` and `b`.
        Mad24 "mad24" First,
        /// `d = a * b + c`, rounded once.
        Fma "fma" First,
        /// `d = abs(a - b) + c`.
        Sad "sad" First,
        /// `d = c` plus the dot product of two halves of `a` and two bytes of `b`.
        Dp2a "dp2a" First,
        /// `d = c` plus the dot product of the four bytes of `a` and of `b`.
        Dp4a "dp4a" First,
        /// `d = abs(a)`.
        Abs "abs" First,
        /// `d = -a`.
        Neg "neg" First,
        /// The lesser of `a` and `b`.
        Min "min" First,
        /// The greater of `a` and `b`.
        Max "max" First,
        /// `b` with the sign of `a`.
        Copysign "copysign" First,
    }
    Division {
        /// `d = a / b`.
        Div "div" First,
        /// `d = a % b`.
        Rem "rem" First,
        /// `d = 1 / a`.
        Rcp "rcp" First,
        /// `d = sqrt(a)`.
        Sqrt "sqrt" First,
    }
    SpecialFunction {
        /// `d = 1 / sqrt(a)`.
        Rsqrt "rsqrt" First,
        /// `d = sin(a)`.
        Sin "sin" First,
        /// `d = cos(a)`.
        Cos "cos" First,
        /// `d = log2(a)`.
        Lg2 "lg2" First,
        /// `d = 2^a`.
        Ex2 "ex2" First,
        /// `d = tanh(a)`.
        Tanh "tanh" First,
    }
    Bitwise {
        /// `d = a & b`.
        And "and" First,
        /// The bits that are in `a` or in `b`.
        Or "or" First,
        /// `d = a ^ b`.
        Xor "xor" First,
        /// `d = ~a`.
        Not "not" First,
        /// `d = !a`, as in C.
        Cnot "cnot" First,
        /// Any function of three bits, given by its truth table.
        Lop3 "lop3" First,
        /// `d = a << b`.
        Shl "shl" First,
        /// `d = a >> b`.
        Shr "shr" First,
        /// A funnel shift of the 64 bits of `b` and `a`.
        Shf "shf" First,
        /// The number of set bits.
        Popc "popc" First,
        /// The number of leading zeros.
        Clz "clz" First,
        /// The bits in reverse order.
        Brev "brev" First,
        /// The place of the highest bit that is no sign bit.
        Bfind "bfind" First,
        /// The place of the n-th set bit from a given one.
        Fns "fns" First,
        /// Extracts a bit field.
        Bfe "bfe" First,
        /// Inserts a bit field.
        Bfi "bfi" First,
        /// A mask of consecutive bits.
        Bmsk "bmsk" First,
        /// Extends the low bits by their sign or by zeros.
        Szext "szext" First,
        /// Picks four of the eight bytes of `a` and `b`.
        Prmt "prmt" First,
    }
    Comparison {
        /// Compares, and gives a number.
        Set "set" First,
        /// Compares, and gives a predicate.
        Setp "setp" First,
        /// Whether a float is finite, a NaN, subnormal and so on.
        Testp "testp" First,
        /// `d = c ? a : b`, for a predicate `c`.
        Selp "selp" First,
        /// `d = c >= 0 ? a : b`.
        Slct "slct" First,
    }
    Conversion {
        /// Converts, rounds or packs.
        Cvt "cvt" First,
    }
    Move {
        /// Copies, packs or unpacks registers, or takes a variable's address.
        Mov "mov" First,
        /// Converts an address to or from the generic space.
        Cvta "cvta" First,
        /// Whether a generic address lies in a state space.
        Isspacep "isspacep" First,
        /// The same shared address in another block of the cluster.
        Mapa "mapa" First,
        /// The block of the cluster that a shared address lies in.
        Getctarank "getctarank" First,
    }
    Load {
        /// Loads.
        Ld "ld" First,
        /// Loads from an address that all lanes share.
        Ldu "ldu" First,
        /// Loads 8 by 8 tiles from shared memory into a warp's fragments.
        Ldmatrix "ldmatrix" First,
    }
    Store {
        /// Stores.
        St "st" Nothing,
        /// Stores a warp's fragments to shared memory.
        Stmatrix "stmatrix" Nothing,
    }
    Atomic {
        /// Updates memory, and gives the old value.
        Atom "atom" First,
        /// Updates memory.
        Red "red" Nothing,
        /// Loads, stores or reduces on several devices at once.
        Multimem "multimem" FirstUnlessAddress,
    }
    AsyncCopy {
        /// `cp.async` and `cp.reduce.async`, with their groups and waits.
        Cp "cp" Nothing,
        /// Edits the descriptor of a bulk tensor copy.
        Tensormap "tensormap" Nothing,
    }
    Texture {
        /// Samples a texture.
        Tex "tex" First,
        /// Gathers the four texels of a bilinear sample.
        Tld4 "tld4" First,
        /// Asks about a texture.
        Txq "txq" First,
        /// Loads from a surface.
        Suld "suld" First,
        /// Stores to a surface.
        Sust "sust" Nothing,
        /// Updates a surface.
        Sured "sured" Nothing,
        /// Asks about a surface.
        Suq "suq" First,
        /// Whether a handle is of a texture, a sampler or a surface.
        Istypep "istypep" First,
    }
    Fence {
        /// Orders the thread's accesses for a block, a device or the system.
        Membar "membar" Nothing,
        /// The same, with a choice of strength, or between proxies.
        Fence "fence" Nothing,
    }
    Barrier {
        /// A barrier of a block or a warp, which all of a warp's lanes reach together.
        Bar "bar" FirstIfReduction,
        /// A barrier of a block or a cluster.
        Barrier "barrier" FirstIfReduction,
        /// An operation on a barrier that lies in shared memory.
        Mbarrier "mbarrier" FirstUnlessAddress,
    }
    Warp {
        /// Reads another lane's register.
        Shfl "shfl" First,
        /// Whether all or any of the lanes' predicates hold, or their mask.
        Vote "vote" First,
        /// The lanes that have the same value.
        Match "match" First,
        /// Reduces the lanes' values.
        Redux "redux" First,
        /// Chooses one lane.
        Elect "elect" First,
        /// The lanes that run together now.
        Activemask "activemask" First,
    }
    Matrix {
        /// A warp's matrix product, `D = A * B + C`.
        Mma "mma" First,
        /// A warp's matrix load, store or product, on opaque fragments.
        Wmma "wmma" FirstUnlessAddress,
        /// Four warps' asynchronous product, which also reads its result's registers; its fence and waits.
        Wgmma "wgmma" FirstIfGroup,
        /// Transposes an 8 by 8 tile across a warp.
        Movmatrix "movmatrix" First,
    }
    Control {
        /// Branches to a label.
        Bra "bra" Nothing,
        /// Branches through a table of labels.
        Brx "brx" Nothing,
        /// Calls a function.
        Call "call" FirstIfGroup,
        /// Returns, or ends a kernel's thread.
        Ret "ret" Nothing,
        /// Ends the thread.
        Exit "exit" Nothing,
        /// Ends the launch with an error.
        Trap "trap" Nothing,
        /// Stops in a debugger.
        Brkpt "brkpt" Nothing,
        /// Suspends the thread for a while.
        Nanosleep "nanosleep" Nothing,
    }
    Hint {
        /// Brings a line into a cache.
        Prefetch "prefetch" Nothing,
        /// Brings a line into the uniform cache.
        Prefetchu "prefetchu" Nothing,
        /// Makes a policy of eviction, for later accesses to name.
        Createpolicy "createpolicy" First,
        /// Changes how soon a line is evicted.
        Applypriority "applypriority" Nothing,
        /// Drops a line without writing it back.
        Discard "discard" Nothing,
        /// Counts an event for a profiler.
        Pmevent "pmevent" Nothing,
        /// Lets a dependent grid start, or waits for the grid before.
        Griddepcontrol "griddepcontrol" Nothing,
        /// Changes how many registers the warp holds.
        Setmaxnreg "setmaxnreg" Nothing,
    }
}
