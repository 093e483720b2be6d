//! The reasons for which a message is dropped. The daemon has a counter for each.

use mma::abi;

/// Why a message went no further. `docs/commands.md` explains each.
#[derive(
    Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray, strum::EnumCount,
)]
#[strum(serialize_all = "snake_case")]
pub enum Dropped {
    Malformed,
    Checksum,
    TooLarge,
    Unclaimed,
    Fragment,
    HandoffFull,
    PoolMax,
    MaxClients,
    MaxConnections,
    BacklogFull,
    RingFull,
    InstanceEnded,
    ChainEnd,
    NoFlow,
    Forged,
    SendFailed,
    LogLimit,
    Filtered,
    Plugin,
    PluginFault,
    NoChain,
    PortFull,
    Overload,
    Memory,
    InstanceQuota,
    PacketQuota,
    NewClientQuota,
    ConnectionQuota,
    BacklogTimeout,
    BackendFull,
    BackendFailed,
    Timeout,
    TokenMalformed,
    TokenOversize,
    TokenForged,
    TokenDenied,
    TokenExpired,
    TokenConstrained,
    TokenEarly,
    TokenReplayed,
    TokenRevoked,
    TokenUnavailable,
}

impl Dropped {
    /// Converts the reason that a guest gave in `EVENT_DROPPED`. A guest can give only the reasons
    /// listed here; any other number counts as `Filtered`.
    pub fn from_guest(kind: u8) -> Self {
        match usize::from(kind) {
            abi::TOKEN_MALFORMED => Self::TokenMalformed,
            abi::TOKEN_OVERSIZE => Self::TokenOversize,
            abi::TOKEN_FORGED => Self::TokenForged,
            abi::TOKEN_DENIED => Self::TokenDenied,
            abi::TOKEN_EXPIRED => Self::TokenExpired,
            abi::TOKEN_CONSTRAINED => Self::TokenConstrained,
            abi::TOKEN_EARLY => Self::TokenEarly,
            abi::TOKEN_REPLAYED => Self::TokenReplayed,
            abi::TOKEN_REVOKED => Self::TokenRevoked,
            abi::TOKEN_UNAVAILABLE => Self::TokenUnavailable,
            abi::DROP_TIMEOUT => Self::Timeout,
            abi::DROP_BACKEND_FULL => Self::BackendFull,
            _ => Self::Filtered,
        }
    }
}
