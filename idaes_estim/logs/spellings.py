"""Units as plants spell them. To teach the package a unit or a spelling, add it to a table here."""

ATMOSPHERE = 101_325.0

# Pascals in each unit that has a gauge form, which is read above one standard atmosphere.
_GAUGES = {"bar": 1e5, "mbar": 100.0, "psi": 6894.757293168361, "Pa": 1.0, "kPa": 1e3, "MPa": 1e6}
_GAUGES |= {"atm": ATMOSPHERE, "at": 98_066.5, "mmHg": 133.322387415}
# Shares of a mixture, which have no dimension but cannot be turned into one another.
BASES = ("mass", "mole", "volume")

# What is added to pint's own definitions.
DEFINITIONS = (
    *(f"{name}_gauge = {size} * pascal; offset: {ATMOSPHERE}" for name, size in _GAUGES.items()),
    *(f"{basis}_fraction = 1" for basis in BASES),
    *(f"{basis}_percent = 0.01" for basis in BASES),
    "mass_ppm = 1e-6",
    "mass_ppb = 1e-9",
    "gas_ppm = 1e-6",
    "gas_ppb = 1e-9",
    "ppb = 1e-9",
    "part_per_trillion = 1e-12",
    "lbmol = 453.59237 * mole",
    "pH_unit = 1",
    "meter_of_water = 9806.65 * pascal",
    "inch_of_water = 0.0254 * meter_of_water",
    "millimeter_of_water = meter_of_water / 1000",
    # Gas volumes at stated conditions are amounts of ideal gas, at one atmosphere.
    "Nm3 = atmosphere * meter ** 3 / (molar_gas_constant * 273.15 * kelvin)",
    "Sm3_15C = Nm3 * 273.15 / 288.15",
    "Sm3_20C = Nm3 * 273.15 / 293.15",
    "normal_liter = Nm3 / 1000",
    "scf = atmosphere * foot ** 3 / (molar_gas_constant * 519.67 * 5 / 9 * kelvin)",
    "MMscf = 1e6 * scf",
    "MMBtu = 1e6 * Btu",
)

# For each unit of time, its seconds and its spellings.
_TIMES = {
    "nanosecond": (1e-9, "ns nanosecond nanoseconds"),
    "microsecond": (1e-6, "us μs usec microsecond microseconds"),
    "millisecond": (1e-3, "ms msec msecs millis millisecs millisecond milliseconds"),
    "second": (1.0, "s sec secs second seconds sek sekunden secondes seg segundos"),
    "minute": (60.0, "min mins minute minutes minuten minutos"),
    "hour": (3600.0, "h hr hrs hour hours std stunden heures horas"),
    "day": (86_400.0, "d dy day days tage jours dias"),
}
SECONDS = {word: seconds for seconds, words in _TIMES.values() for word in words.split()}

# A unit in pint's terms, and its spellings in any letter case. Where a spelling stands for several units,
# the tag's dimension chooses among them; if it cannot, the spelling is refused as ambiguous.
_ANY_CASE = {name: words for name, (_, words) in _TIMES.items()} | {
    "degC": "c °c degc oc celsius centigrade",
    "degF": "f °f degf fahrenheit",
    "degR": "r °r degr rankine",
    "kelvin": "k °k degk kelvin",
    "coulomb": "c",
    "farad": "f",
    "siemens": "s",
    "millisiemens": "ms",
    "microsiemens": "us μs",
    "meter": "m",
    "millimeter": "mm",
    "centimeter": "cm",
    "kilometer": "km",
    "inch": "in",
    "foot": "ft",
    "gram": "g gm gms gr",
    "grain": "gr",
    "milligram": "mg",
    "microgram": "ug μg",
    "kilogram": "kg kgs",
    "metric_ton": "t te mt tonne tonnes ton tons",
    "short_ton": "ton tons",
    "kilotonne": "kt",
    "pound": "lb lbs lbm",
    "kilopound": "klb klbs mlb mlbs",
    "megapound": "mmlb mlb mlbs",
    "mole": "mol gmol gmole",
    "millimole": "mmol",
    "kilomole": "kmol kmole kgmol kgmole",
    "lbmol": "lbmol lbmole lbmols lbmoles",
    "liter": "l lt ltr",
    "milliliter": "ml",
    "gallon": "gal gals usgal",
    "kilogallon": "kgal mgal",
    "megagallon": "mmgal mgal",
    "imperial_gallon": "igal impgal ukgal",
    "oil_barrel": "bbl bbls barrel barrels",
    "kilooil_barrel": "kbbl mbbl",
    "megaoil_barrel": "mmbbl mbbl",
    "meter**3": "cbm cum am3",
    "foot**3": "cf cuft acf",
    "Nm3": "nm3 ncm",
    "Sm3_15C": "sm3 scm sm3_15c",
    "Sm3_20C": "sm3 scm sm3_20c",
    "normal_liter": "nl",
    "scf": "scf",
    "kiloscf": "kscf mscf",
    "MMscf": "mmscf mscf",
    "meter**3/hour": "m3h m3hr m3ph cmh",
    "meter**3/second": "m3s cumec cumecs",
    "meter**3/day": "m3d",
    "liter/second": "lps",
    "liter/minute": "lpm lmin",
    "liter/hour": "lph",
    "megaliter/day": "mld",
    "gallon/minute": "gpm usgpm",
    "gallon/hour": "gph",
    "gallon/day": "gpd",
    "imperial_gallon/minute": "igpm",
    "megagallon/day": "mgd",
    "oil_barrel/day": "bpd bopd bpsd",
    "megaoil_barrel/day": "mbpd mmbpd",
    "oil_barrel/hour": "bph",
    "kilooil_barrel/day": "kbpd kbd mbpd",
    "foot**3/minute": "cfm acfm",
    "foot**3/second": "cfs",
    "foot**3/hour": "cfh acfh",
    "Nm3/hour": "nm3h",
    "kiloNm3": "knm3",
    "normal_liter/minute": "nlpm",
    "scf/minute": "scfm",
    "scf/hour": "scfh",
    "kiloscf/day": "kscfd mscfd",
    "MMscf/day": "mmscfd mscfd",
    "kilogram/hour": "kgh kghr kgph",
    "metric_ton/hour": "tph mtph",
    "short_ton/hour": "tph stph",
    "metric_ton/day": "tpd mtpd",
    "short_ton/day": "tpd stpd",
    "pound/hour": "pph lbh",
    "kilopound/hour": "kpph",
    "pascal": "pa paa",
    "hectopascal": "hpa",
    "kilopascal": "kpa kpaa",
    "megapascal": "mpa mpaa",
    "bar": "bar bara",
    "millibar": "mbar mbara",
    "psi": "psi psia psid",
    "atmosphere": "atm atma",
    "technical_atmosphere": "ata ksc ksca",
    "torr": "torr",
    "mmHg": "mmhg",
    "inHg": "inhg",
    "millimeter_of_water": "mmh2o mmwc mmwg mmws mmaq",
    "cmH2O": "cmh2o cmwc",
    "meter_of_water": "mh2o mwc mws",
    "inch_of_water": "inh2o inwc inwg iwc",
    **{f"{name}_gauge": f"{name.lower()}g {name.lower()}_gauge" for name in _GAUGES},
    "at_gauge": "atg atü kscg at_gauge",
    "bar_gauge": "barg barü bar_gauge",
    "watt": "w",
    "kilowatt": "kw kwth kwe",
    "megawatt": "mw mwth mwe",
    "milliwatt": "mw",
    "kilowatt_hour": "kwh",
    "joule": "j",
    "kilojoule": "kj",
    "kilocalorie": "kcal",
    "gigacalorie": "gcal",
    "Btu": "btu",
    "kiloBtu": "kbtu mbtu",
    "MMBtu": "mmbtu mbtu",
    "volt": "v vdc vac",
    "millivolt": "mv",
    "kilovolt": "kv",
    "ampere": "amp amps",
    "milliampere": "ma",
    "hertz": "hz",
    "rpm": "rpm",
    "centipoise": "cp cps",
    "centistokes": "cst",
    "percent": "% pct perc percent",
    "permille": "‰ ppt",
    "part_per_trillion": "ppt",
    "ppm": "ppm",
    "ppb": "ppb",
    "mass_ppm": "ppmw wppm ppmwt",
    "mass_ppb": "ppbw",
    "gas_ppm": "ppmv vppm ppmvd",
    "gas_ppb": "ppbv",
    "pH_unit": "ph",
    "dimensionless": "frac fraction ratio dimensionless unitless",
}
# Spellings whose letter case says something. They are looked up first.
EXACT = {
    "M": ["meter", "molar"],
    "mM": ["millimolar"],
    "mW": ["milliwatt"],
    "MW": ["megawatt"],
    "mPa": ["millipascal"],
    "mpa": ["millipascal", "megapascal"],
    "ML": ["milliliter", "megaliter"],
    "Ml": ["milliliter", "megaliter"],
    "Mg": ["milligram", "megagram"],
    "Mt": ["metric_ton", "megatonne"],
    "Mmol": ["millimole", "megamole"],
    # A plant's Mm3 and km3 are a million and a thousand cubic metres, not cubes of a length.
    **{word: ["millimeter**3", "gigaliter"] for word in ("Mm3", "MM3")},
    **{word: ["kilometer**3", "megaliter"] for word in ("km3", "Km3", "KM3")},
    "MV": ["millivolt", "megavolt"],
    "nl": ["nanoliter", "normal_liter"],
    "nL": ["nanoliter"],
}
ANY_CASE: dict[str, list[str]] = {}
for _unit, _words in _ANY_CASE.items():
    for _word in _words.split():
        ANY_CASE.setdefault(_word, []).append(_unit)

_BASIS_WORDS = {
    "mass": r"wt|weight|mass|gew|w/w|m/m|w",
    "mole": r"mole?|molar|mol/mol",
    "volume": r"vol|volume|v/v|v",
}
_PRESSURE = r"\b(m?bar|psi|[km]?pa|atm|ksc|mmhg)[ _-]?"
# Spellings of several words, as patterns in any letter case, and what takes their place. In order.
PHRASES = (
    (r"^-+$|^1$", "dimensionless"),
    (r"(?:Δ|delta[ _])(?:°|deg ?)([cf])\b", lambda found: f"delta_deg{found[1].upper()}"),
    (r"(?:\b(?:degrees?|degs?|grad|grd)[ ._]*|° *)(c|f|k|r)(?:elsius|ahrenheit|elvin|ankine)?\b", r"deg\1"),
    *(
        (
            rf"^(?:(?:{words})[ ._-]*(?:%|pct|percent)|(?:%|pct|percent) ?(?:by )?\(?(?:{words})\)?)$",
            f"{basis}_percent",
        )
        for basis, words in _BASIS_WORDS.items()
    ),
    *((rf"^(?:{words})[ ._-]*frac(?:tion)?$", f"{basis}_fraction") for basis, words in _BASIS_WORDS.items()),
    (r"^(?:w/w)$", "mass_fraction"),
    (r"^(?:v/v)$", "volume_fraction"),
    (r"^(pp[mb]) ?\(?([wv])(?:t|ol)?\)?$", r"\1\2"),
    (r"^% ?(?:open|rh|span|level|full|speed|output|op)$", "%"),
    (r"^kgf? ?/ ?cm\^?2(?= ?\(?[ag])", "ksc"),
    (r"^kg ?/ ?cm\^?2$", "ksc"),
    (_PRESSURE + r"\(?(?:g|ga|gauge|gage|ü)\)?$", r"\1g"),
    (_PRESSURE + r"\(?(?:a|abs|absolute)\)?$", r"\1"),
    (r"\b(mm|cm|m|in)\.? (h2o|hg|w\.?[cgs]\b\.?)", lambda found: found[1] + found[2].replace(".", "")),
    (r"\b(us|uk|imp)\.? (gal|gpm)", r"\1\2"),
    (r"\b(lb|kg|g)[ -](mol)", r"\1\2"),
    (r"\bcu\.? ?(ft|m)\b", r"cu\1"),
    (r"^([ns]m)\^3", r"\g<1>3"),
    (r"^(l|gal)/m$", r"\1/min"),
    (r"^ml/min$", "milliliter/min"),
    (r"^(?-i:M)l/d(?:ay)?$", "mld"),
    (r"^b/d$", "bpd"),
    (r"^#(?=/)", "lb"),
    (r"^(?:r|u|rev)/min$", "rpm"),
    (r"^(m3|nm3|kg|t|l|lb|mol|kmol|gal|bbl|mg|g)_(?=(?:h|hr|s|min|d|day|l|m3)$)", r"\1/"),
    (r"[ _]per[ _]", "/"),
    (r"/(m2|kg|mol|kmol)(k|s|h)$", r"/\1/\2"),
)
# Spellings that have a further meaning when they stand alone.
ALONE = {"m": ["meter", "minute"]}

# What a flowsheet that states no units is usually written in.
USUAL_IN_MODELS = """K degC degF degR Pa kPa MPa bar psi m3/s m3/min m3/h m3/d L/s L/min L/h gpm
g/s kg/s kg/min kg/h t/h lb/h mol/s mol/min mol/h kmol/s kmol/h W kW MW kJ/min kJ/h m cm mm ft m3 L kg g lb"""

# Endings that are taken for a unit even with no brackets round them, as in flow_m3h or "T degC".
# Short words such as K, m or min are not among them: T_min and k_m are names.
BARE = {word for word in ANY_CASE if len(word) > 2 and word not in SECONDS} | {"%", "kw", "°c", "°f"}
BARE -= {"ratio", "frac", "fraction", "perc", "cum", "mol", "gal", "vac"}
BARE -= {"ata", "atm", "paa", "pag", "cps", "cst", "amp"}
# Short endings that are units only after the name of their quantity, as in temp_F or "Level mm".
AFTER_QUANTITY = {
    "temp|temperature|temperatur": "c|f|k",
    "level|height|length|depth": "m|mm|cm|ft",
    "pressure|press|druck": "pa|atm",
    "weight|mass": "g|kg|lb|t",
    "volume|vol": "l|ml|m3|gal",
    "power|duty": "w|mw",
    "current": "ma",
    "voltage": "v|mv",
}
