//! Saving, comparing and plotting results.
