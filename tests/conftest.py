import logging

import matplotlib

matplotlib.use("Agg")
logging.getLogger("liesel").setLevel(logging.ERROR)
