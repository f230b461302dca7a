# Rscript bgms.R ITEMS.csv DRAWS WARMUP CORES OUT.csv
#
# The peer of selection_speed.py. It fits four chains, prints its wall and CPU seconds, and writes
# the edges' indicators with the chains stacked. Without arguments it prints the Wenchuan table.
suppressMessages(library(bgms))
given <- commandArgs(trailingOnly = TRUE)
if (length(given) == 0) {
  write.csv(Wenchuan, stdout(), row.names = FALSE)
  quit()
}

items <- read.csv(given[1])
counts <- as.integer(given[2:4])
# Our slab has an sd of 1 / (levels - 1), and a coupling in bgms is half of ours.
slab <- normal_prior(scale = 1 / (2 * diff(range(items))))

began <- proc.time()
fit <- bgm(
  items,
  interaction_prior = slab,
  iter = counts[1], warmup = counts[2], cores = counts[3], chains = 4, seed = 1,
  verbose = FALSE, display_progress = "none"
)
spent <- proc.time() - began

write.csv(do.call(rbind, fit$raw_samples$indicator), given[5], row.names = FALSE)
cat(spent[["elapsed"]], spent[["user.self"]] + spent[["sys.self"]], "\n")
