"""The families of sites. Each gives its node, plan, function, samples and rule of profit."""
